// Threads that hold a group's tokens in their registers, and find where to cut it.
#pragma once

#include "adaptive/steps.cuh"

namespace skiptile::adaptive {

// A block holds this many tokens: of one group, or of several.
inline constexpr int kSlotBits = 11;
inline constexpr int kSlots = 1 << kSlotBits;

struct Point {
  static constexpr int kPairs = kFeatures / 2;

  __half2 pairs[kPairs];

  template <class PairAt>
  __device__ __forceinline__ static Point of(PairAt pair_at) {
    Point point;
#pragma unroll
    for (int at = 0; at < kPairs; ++at) point.pairs[at] = pair_at(at);
    return point;
  }
  __device__ __forceinline__ static Point zero() {
    return of([](int) { return __float2half2_rn(0); });
  }
  __device__ __forceinline__ static Point of_words(uint4 low, uint4 high) {
    const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    return of([&](int at) { return reinterpret_cast<const __half2&>(words[at]); });
  }
  __device__ __forceinline__ static Point read(const HalfFeatures& features) {
    const auto* words = reinterpret_cast<const uint4*>(&features);
    return of_words(__ldg(words), __ldg(words + 1));
  }

  __device__ __forceinline__ void add(float factor, const Point& other) {
    const __half2 factors = __float2half2_rn(factor);
    *this = of([&](int at) { return __hfma2(factors, other.pairs[at], pairs[at]); });
  }
  __device__ __forceinline__ float dot(const Point& other) const {
    __half2 sums = pairs[0] * other.pairs[0];
#pragma unroll
    for (int at = 1; at < kPairs; ++at) sums = __hfma2(pairs[at], other.pairs[at], sums);
    return __half2float(sums.x + sums.y);
  }
  __device__ __forceinline__ __half largest() const {
    __half2 most = __habs2(pairs[0]);
#pragma unroll
    for (int at = 1; at < kPairs; ++at) most = __hmax2(most, __habs2(pairs[at]));
    return __hmax(most.x, most.y);
  }
  // Keeps products with it in range.
  __device__ __forceinline__ Point scaled_down() const {
    const __half2 factors = __float2half2_rn(__fdividef(1, fmaxf(largest(), 0x1p-15F)));
    return of([&](int at) { return pairs[at] * factors; });
  }
};

// Shared memory. Each has two copies, used in turn, which saves a barrier after every read.
template <int kOwn>
struct TeamStorage {
  static constexpr int kThreads = kSlots / kOwn;

  __half2 sums[2][kThreads / kWarpSize][Point::kPairs];
  uint32_t keys[2][kOwn][kThreads];
};

// A power of two of consecutive threads, with kOwn slots each. Its first `count` slots hold tokens.
// All teams of a block have one size, and make the same calls.
template <int kOwn>
class Team {
 public:
  Point tokens[kOwn];
  // Each ends in kSlotBits that name its token. sort_along() puts them in the order of the tokens.
  uint32_t keys[kOwn];

  __device__ explicit Team(TeamStorage<kOwn>& shared) : shared_(shared) {}

  __device__ __forceinline__ void regroup(int slots, int count) {
    threads_ = slots / kOwn;
    count_ = count;
  }
  __device__ __forceinline__ bool holds(int own) const { return rank() * kOwn + own < count_; }

  // Moves the tokens' mean to zero, and returns it. Empty slots become zero.
  __device__ __forceinline__ Point centre() {
    Point mean = Point::zero();
    mean.add(__fdividef(1, kTerm * greater(count_, 1)),
             sum_tokens([&](int own) { return holds(own) ? kTerm : 0; }));
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      tokens[own].add(-1, mean);
      if (!holds(own)) tokens[own] = Point::zero();
    }
    return mean;
  }

  // The axis along which to part the `first` tokens from the others, once they are centred.
  __device__ __forceinline__ Point find_axis(int first) {
    Point spreads = Point::zero();
#pragma unroll
    for (const Point& token : tokens) {
      spreads.add(kTerm, Point::of([&](int at) { return __habs2(token.pairs[at]); }));
    }
    spreads = sum(spreads);
    const __half2 widest = __half2half2(spreads.largest());
    Point axis = Point::of([&](int at) { return __heq2(spreads.pairs[at], widest); });
#pragma unroll 1
    for (int round = 0; round < kRoundsAtMean; ++round) {
      axis = sum_tokens([&](int own) {
               return copysignf(kTerm, axis.dot(tokens[own]));
             }).scaled_down();
    }
#pragma unroll 1
    for (int round = 0; round < kRoundsAtMedian; ++round) {
      uint32_t sorted[kOwn];
#pragma unroll
      for (int own = 0; own < kOwn; ++own) sorted[own] = keys[own] = key_along(axis, own);
      sort(sorted);
      const uint32_t cut = key_at(sorted, first);
      axis = sum_tokens([&](int own) { return keys[own] < cut ? -kTerm : kTerm; }).scaled_down();
    }
    return axis;
  }

  __device__ __forceinline__ void sort_along(const Point& axis) {
#pragma unroll
    for (int own = 0; own < kOwn; ++own) keys[own] = key_along(axis, own);
    sort(keys);
  }

  // The same bits in every thread.
  __device__ __forceinline__ Point sum(Point point) {
    if (threads_ < Point::kPairs) {
      for (int distance = 1; distance < threads_; distance *= 2) {
        point =
            Point::of([&](int at) { return point.pairs[at] + across(point.pairs[at], distance); });
      }
      return point;
    }
    // Eight lanes first share the pairs out, so that the other steps move one register each.
    __half2 own = sum_and_deal<1>(point.pairs);
    if (threads_ > 8) own += across(own, 8);
    if (threads_ > 16) own += across(own, 16);
    if (threads_ > kWarpSize) {
      auto& sums = shared_.sums[sums_turn_ ^= 1];
      if (lane_index() < Point::kPairs) sums[threadIdx.x / kWarpSize][lane_index()] = own;
      __syncthreads();
      own = __float2half2_rn(0);
      const int first_warp = (threadIdx.x - rank()) / kWarpSize;
      for (int warp = lane_index() / 8; warp < threads_ / kWarpSize; warp += 4) {
        own += sums[first_warp + warp][lane_index() % 8];
      }
      own += across(own, 8);
      own += across(own, 16);
    }
    return Point::of([&](int at) { return __shfl_sync(kAllLanes, own, at, Point::kPairs); });
  }

 private:
  static constexpr float kTerm = 1.0F / 16;  // keeps a sum over all slots within fp16

  template <class T>
  __device__ __forceinline__ static T across(T value, int lanes) {
    return __shfl_xor_sync(kAllLanes, value, lanes);
  }
  __device__ __forceinline__ int rank() const { return threadIdx.x & (threads_ - 1); }

  template <class Factor>
  __device__ __forceinline__ Point sum_tokens(Factor factor) {
    Point total = Point::zero();
#pragma unroll
    for (int own = 0; own < kOwn; ++own) total.add(factor(own), tokens[own]);
    return sum(total);
  }

  __device__ __forceinline__ uint32_t key_along(const Point& axis, int own) const {
    const int bits = __float_as_int(axis.dot(tokens[own]));
    const uint32_t ordered = holds(own) ? bits ^ (bits >> 31 | INT_MIN) : ~0U;
    return (ordered & ~(kSlots - 1U)) | keys[own] % kSlots;
  }

  __device__ __forceinline__ uint32_t key_at(const uint32_t (&sorted)[kOwn], int slot) {
    uint32_t key = sorted[0];
#pragma unroll
    for (int own = 1; own < kOwn; ++own) key = slot % kOwn == own ? sorted[own] : key;
    if (threads_ <= kWarpSize) return __shfl_sync(kAllLanes, key, slot / kOwn, threads_);
    auto& shared = shared_.keys[keys_turn_ ^= 1][0];
    shared[threadIdx.x] = key;
    __syncthreads();
    return shared[threadIdx.x - rank() + slot / kOwn];
  }

  // A bitonic network, in the form that only ever sorts upwards.
  __device__ __forceinline__ void sort(uint32_t (&values)[kOwn]) {
#pragma unroll
    for (int size = 2; size <= kOwn; size *= 2) {
      compare_own(values, size - 1);
      merge_own(values, size / 4);
    }
#pragma unroll 1
    for (int size = 2; size <= threads_; size *= 2) {
      compare_across<kOwn - 1>(values, size - 1, size / 2);
#pragma unroll 1
      for (int distance = size / 4; distance > 0; distance /= 2) {
        compare_across<0>(values, distance, distance);
      }
      merge_own(values, kOwn / 2);
    }
  }
  __device__ __forceinline__ static void merge_own(uint32_t (&values)[kOwn], int first_distance) {
#pragma unroll
    for (int distance = kOwn / 2; distance > 0; distance /= 2) {
      if (distance <= first_distance) compare_own(values, distance);
    }
  }
  __device__ __forceinline__ static void compare_own(uint32_t (&values)[kOwn], int flipped) {
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      if ((own ^ flipped) < own) continue;
      const uint32_t least = min(values[own], values[own ^ flipped]);
      values[own ^ flipped] = max(values[own], values[own ^ flipped]);
      values[own] = least;
    }
  }
  template <int kFlippedSlots>
  __device__ __forceinline__ void compare_across(uint32_t (&values)[kOwn], int flipped, int top) {
    uint32_t others[kOwn];
    if (flipped < kWarpSize) {
#pragma unroll
      for (int own = 0; own < kOwn; ++own)
        others[own] = across(values[own ^ kFlippedSlots], flipped);
    } else {
      auto& shared = shared_.keys[keys_turn_ ^= 1];
#pragma unroll
      for (int own = 0; own < kOwn; ++own) shared[own][threadIdx.x] = values[own];
      __syncthreads();
#pragma unroll
      for (int own = 0; own < kOwn; ++own) {
        others[own] = shared[own ^ kFlippedSlots][threadIdx.x ^ flipped];
      }
    }
    const bool upper = (threadIdx.x & top) != 0;
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      values[own] = upper ? max(values[own], others[own]) : min(values[own], others[own]);
    }
  }

  TeamStorage<kOwn>& shared_;
  int threads_ = 0;
  int count_ = 0;
  int sums_turn_ = 0;
  int keys_turn_ = 0;
};

}  // namespace skiptile::adaptive
