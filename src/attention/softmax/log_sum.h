// The state of a softmax over some of a row's keys, and the one merge of two such states.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/portable.h"

namespace skiptile::attention {

inline constexpr float kLn2 = 0.6931471805599453F;
inline constexpr float kLog2E = 1.4426950408889634F;

SKIPTILE_HD float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

SKIPTILE_HD float fast_log2(float x) {
#ifdef __CUDA_ARCH__
  return __log2f(x);
#else
  return log2f(x);
#endif
}

SKIPTILE_HD float quick_quotient(float dividend, float divisor) {
#ifdef __CUDA_ARCH__
  return __fdividef(dividend, divisor);
#else
  return dividend / divisor;
#endif
}

// A sum of powers of two: total * 2^(origin * log2_scale). An origin that stays a raw logit cannot
// overflow, whatever the scale.
struct alignas(8) LogSum {
  float origin;
  float total;

  // The origin is finite, so that a hidden logit gives 0 and not NaN.
  SKIPTILE_HD static LogSum empty() { return {-FLT_MAX, 0}; }
  // For a sum that is known by its logarithm.
  SKIPTILE_HD static LogSum of_log(float log) {
    return log == -kInfinity ? empty() : LogSum{log, 1};
  }

  // The factors that move what was counted from each origin to the new one.
  struct Shrink {
    float own;
    float other;
  };

  SKIPTILE_HD Shrink add(LogSum other, float log2_scale = 1) {
    const float larger = fmaxf(origin, other.origin);
    const Shrink shrink{fast_exp2((origin - larger) * log2_scale),
                        fast_exp2((other.origin - larger) * log2_scale)};
    *this = {larger, total * shrink.own + other.total * shrink.other};
    return shrink;
  }

#ifdef __CUDACC__
  template <int kCount, class Exponent>
  __device__ __forceinline__ void add_all(Exponent exponent) {
    float exponents[kCount];
    float largest = origin;
#pragma unroll
    for (int at = 0; at < kCount; ++at) largest = fmaxf(largest, exponents[at] = exponent(at));
    total *= fast_exp2(origin - largest);
    origin = largest;
#pragma unroll
    for (const float each : exponents) total += fast_exp2(each - largest);
  }

  // Adds up the lanes that differ only in the bits from kFrom to below kTo.
  template <int kFrom, int kTo>
  __device__ __forceinline__ void add_lanes(float log2_scale = 1) {
#pragma unroll
    for (int lanes = kFrom; lanes < kTo; lanes *= 2) {
      add({__shfl_xor_sync(~0U, origin, lanes), __shfl_xor_sync(~0U, total, lanes)}, log2_scale);
    }
  }
#endif

  SKIPTILE_HD float log2() const { return origin + fast_log2(total); }
  // What turns a weighted sum into a mean. Zero for a row with nothing in it.
  SKIPTILE_HD float normaliser() const { return total == 0 ? 0.0F : quick_quotient(1, total); }
};

// The share of a row's softmax, from two logarithms. A row that is not finite has no say.
SKIPTILE_HD float share_of(float log, float total) {
  const float share = fast_exp2(log - total);
  return share <= FLT_MAX ? lesser(share, 1.0F) : 0;
}

// Some channels of an output that has not been normalised.
template <int kChannels>
struct Partial {
  LogSum weights = LogSum::empty();
  float sums[kChannels] = {};

  SKIPTILE_HD void add(const Partial& other, float log2_scale = 1) {
    const LogSum::Shrink shrink = weights.add(other.weights, log2_scale);
    for (int at = 0; at < kChannels; ++at) {
      sums[at] = sums[at] * shrink.own + other.sums[at] * shrink.other;
    }
  }
};

// How a whole row ends: the factor for its sums, and its natural log-sum-exp.
struct RowEnd {
  float factor;
  float lse;
};

// `sink` is -inf for a row without one.
SKIPTILE_HD RowEnd end_row(LogSum row, float log2_scale, float sink = -kInfinity) {
  if (row.total == 0) return {0, sink};
  const float lse = row.origin * (log2_scale * kLn2) + fast_log2(row.total) * kLn2;
  if (sink == -kInfinity) return {row.normaliser(), lse};
  LogSum both{lse, 1};
  const float share = both.add({sink, 1}, kLog2E).own * both.normaliser();
  return {share * row.normaliser(), both.origin + fast_log2(both.total) * kLn2};
}

}  // namespace skiptile::attention
