// From a tile's products of int8 to its weights in 8 bits, for 16 rows in a warp's accumulators.
// Each row's largest logit in the tile, its peak, gets the largest weight.
#pragma once

#include "attention/forward/tile_rules.cuh"
#include "cuda/bytes.cuh"
#include "cuda/warp.cuh"

namespace skiptile::attention {

// A logit is a product times its key's scale, times `scale`, plus `offset`.
struct alignas(8) RowScale {
  float scale;
  float offset;
};

// An integer below 2^23 has the bits of the subnormal float that is 2^-149 times as large. GPUs
// compute with those at full speed, so no conversion is needed in either direction.
inline constexpr float kLeastFloat = 0x1p-149F;

// Also zero for NaN.
__device__ __forceinline__ float saturated_fma(float a, float b, float c) {
  asm("fma.rn.sat.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}

// A coder makes words whose byte kByte is a weight. start() takes a logit's difference from its
// peak, and code() finishes that. step() goes on from there to a product that is `distance` lower.
// Scales count kOctave to each power of two.

// e4m3 codes are nearly logarithms, so this needs no exponential. A code has 8 bits of fraction.
struct LogCoder {
  using Product = int;
  static constexpr int kByte = 1;
  static constexpr float kTop = kLargestFloat8;
  static constexpr float kOctave = kOctaveCodes * 256;

  __device__ static float value(int product) { return product; }
  __device__ static float start(float difference, float scale) {
    return saturated_fma(fmaf(difference, scale, (kTopCode + 0.5F) * 256), kLeastFloat, 0);
  }
  __device__ static int step(float start, int distance, float slope) {
    return __float_as_int(saturated_fma(__int_as_float(distance), slope, start));
  }
  __device__ static int code(float start) { return __float_as_int(start); }
};

// uint8. Its products begin at the bits of kZero, which makes them floats that count in ones.
struct LinearCoder {
  using Product = float;
  static constexpr float kZero = 0x1.8p23F;
  static constexpr int kByte = 0;
  static constexpr float kTop = 255;
  static constexpr float kOctave = 1;

  __device__ static float value(float product) { return product - kZero; }
  __device__ static float start(float difference, float scale) { return difference * scale; }
  __device__ static int step(float start, float distance, float slope) {
    return code(fmaf(distance, slope, start));
  }
  __device__ static int code(float start) {
    return __float_as_int(saturated_fma(fast_exp2(start), kTop * kLeastFloat, 0));
  }
};

__device__ constexpr int box_of(int value) { return column_step(value) / kBlockKeys; }

// A peak is a product times its key's scale, and times its row's `octaves` a coder's exponent.
template <class Coder, bool kSomeHidden, int kCount, int kBoxes>
__device__ __forceinline__ void code_products(const typename Coder::Product (&products)[kCount],
                                              const float (&key_scales)[kBoxes],
                                              const float (&octaves)[2], float (&peaks)[2],
                                              int (&codes)[kCount]) {
  using Product = typename Coder::Product;
  int largest_bits[2][kBoxes];
#pragma unroll
  for (int value = 0; value < kCount; value += 2) {
    int& own = largest_bits[half_of(value)][box_of(value)];
    const int first = bits_as<int>(products[value]);
    const int second = bits_as<int>(products[value + 1]);
    own = column_step(value) % kBlockKeys == 0 ? greater(first, second)
                                               : __vimax3_s32(own, first, second);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float scaled[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const auto largest = bits_as<Product>(largest_bits[half][box]);
      scaled[box] = kSomeHidden && largest == kHidden<Product>
                        ? -kInfinity
                        : __fmul_rn(Coder::value(largest), key_scales[box]);
    }
    peaks[half] =
        gpu::max_lanes<1, 4>(kBoxes == 1 ? scaled[0] : fmaxf(scaled[0], scaled[kBoxes - 1]));
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const auto largest = bits_as<Product>(largest_bits[half][box]);
      const float start = Coder::start(scaled[box] - peaks[half], octaves[half]);
      // Never so flat that a hidden product's distance would not take it to zero.
      const float slope = fmaf(key_scales[box], -octaves[half], -0x1p-100F);
#pragma unroll
      for (int value = 0; value < kCount; ++value) {
        if (half_of(value) != half || box_of(value) != box) continue;
        codes[value] = Coder::step(start, largest - products[value], slope);
      }
    }
  }
}

// For a soft cap or a floating mask, which edit(logits) applies. A peak is then a logit.
template <class Coder, int kCount, int kBoxes, class Edit>
__device__ __forceinline__ void code_logits(const typename Coder::Product (&products)[kCount],
                                            const float (&key_scales)[kBoxes], const RowScale* rows,
                                            const float (&octaves)[2], float (&peaks)[2],
                                            int (&codes)[kCount], Edit edit) {
  float logits[kCount];
#pragma unroll
  for (int value = 0; value < kCount; ++value) {
    const auto [scale, offset] = rows[row_of_half(half_of(value))];
    logits[value] = fmaf(Coder::value(products[value]), key_scales[box_of(value)] * scale, offset);
  }
  edit(logits);
  peaks[0] = peaks[1] = -kInfinity;
#pragma unroll
  for (int value = 0; value < kCount; ++value) {
    peaks[half_of(value)] = max_keeping_nan(peaks[half_of(value)], logits[value]);
  }
#pragma unroll
  for (float& peak : peaks) peak = gpu::max_lanes<1, 4>(peak);
#pragma unroll
  for (int value = 0; value < kCount; ++value) {
    const int half = half_of(value);
    codes[value] = Coder::code(Coder::start(logits[value] - peaks[half], octaves[half]));
  }
}

// The A operands of the product with v, four words for each 32 keys.
template <class Coder, int kCount>
__device__ __forceinline__ void pack_codes(const int (&codes)[kCount],
                                           uint32_t (&packed)[kCount / 4]) {
#pragma unroll
  for (int word = 0; word < kCount / 4; ++word) {
    const int* own = codes + word / 2 * 8 + word % 2 * 2;
    packed[word] = gpu::gather_bytes<Coder::kByte>(own[0], own[1], own[4], own[5]);
  }
}

// Applies a tile's rules, and turns its products into weights. `rows` are those of the whole tile.
template <class Coder, bool kScales, class Rules, int kCount, int kBoxes>
__device__ __forceinline__ void weigh_tile(typename Coder::Product (&products)[kCount],
                                           const float (&key_scales)[kBoxes], const RowScale* rows,
                                           const float (&octaves)[2], const EngineParams& params,
                                           const Work& work, const Rules& rules, int steps,
                                           auto first_row, auto rules_are_read, float (&peaks)[2],
                                           uint32_t (&weights)[kCount / 4]) {
  int codes[kCount];
  if (steps == 0) {
    rules_are_read();
    code_products<Coder, false>(products, key_scales, octaves, peaks, codes);
    return pack_codes<Coder>(codes, weights);
  }
  if constexpr (kScales) {
    if (steps & Rules::kScale) {
      code_logits<Coder>(products, key_scales, rows + first_row(), octaves, peaks, codes,
                         [&](float(&logits)[kCount]) {
                           apply_rules<true>(logits, params, work, rules, steps, first_row());
                           rules_are_read();
                         });
      return pack_codes<Coder>(codes, weights);
    }
  }
  apply_rules<false, true>(products, params, work, rules, steps, first_row());
  rules_are_read();
  code_products<Coder, true>(products, key_scales, octaves, peaks, codes);
  pack_codes<Coder>(codes, weights);
  if (Rules::log2_count(steps) == 0) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    peaks[half] += __fdividef(Rules::log2_count(steps) * Coder::kOctave, octaves[half]);
  }
}

}  // namespace skiptile::attention
