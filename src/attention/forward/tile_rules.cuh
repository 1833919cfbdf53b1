// What hides and changes the logits of a tile on a GPU. All are branches that a plain tile skips.
#pragma once

#include "attention/forward/forward.h"
#include "attention/softmax/softmax.cuh"
#include "cuda/ptx/async_copy.cuh"

namespace skiptile::attention {

struct TileRules {
  enum Step { kScale = 1, kMask = 2, kHide = 4 };
  static constexpr int kWriters = 1;  // lanes of the loader, each of which arrives

  Window window;
  int begin;
  int steps;

  __device__ static float log2_count(int /*steps*/) { return 0; }
};

// A whole warp calls this. Padding shows an interval of a tile's keys, which a window hides for
// less than the mask's elements would.
template <int kKeys>
__device__ __forceinline__ void narrow_to_mask(const EngineParams& params, const Work& work,
                                               KeyTile& tile) {
  if (!tile.mixed) return;
  Interval shown{kKeys, 0};
  int plain = 0;
#pragma unroll 1
  for (int key = lane_index(); key < kKeys; key += gpu::kWarpSize) {
    if (!tile.window.keys.holds(key)) continue;
    const float bias = params.edits.mask.key_bias(work.sequence, tile.begin + key);
    if (bias != -kInfinity) shown = {lesser(shown.begin, key), key + 1};
    plain += bias == 0 ? 1 : 0;
  }
  shown.end = __reduce_max_sync(gpu::kAllLanes, shown.end);
  shown.begin = lesser(__reduce_min_sync(gpu::kAllLanes, shown.begin), shown.end);
  tile.window.keys = shown;
  tile.mixed = __reduce_add_sync(gpu::kAllLanes, plain) != shown.size();
}

// Whether a row of a narrowed tile may hold NaN, because no query of the sequence sees it.
__device__ __forceinline__ bool is_masked_out(const EngineParams& params, const Work& work,
                                              const KeyTile& tile, int row) {
  return !tile.window.keys.holds(row) ||
         (tile.mixed && params.edits.mask.key_bias(work.sequence, tile.begin + row) == -kInfinity);
}

template <int kKeys>
__device__ __forceinline__ TileRules rules_of(const EngineParams& params, const Work& work,
                                              const KeyTile& tile) {
  return {tile.window, tile.begin,
          (params.edits.scales ? TileRules::kScale : 0) |
              (params.edits.masks(tile.mixed) ? TileRules::kMask : 0) |
              (tile.window.covers(work.queries.size(), kKeys) ? 0 : TileRules::kHide)};
}

// With a cap, the products become arguments of tanh first.
template <int kCount>
__device__ __forceinline__ void scale_logits(float (&logits)[kCount], const LogitEdits& edits,
                                             int columns) {
  const float scale = edits.scale;
  const float softcap = edits.softcap;
#pragma unroll
  for (int value = 0; value < kCount; ++value) {
    multiply_in_place(logits[value], scale);
  }
  if (softcap == 0) return;
  constexpr int kRun = 8;
  const auto exp2 = [](float x) { return fast_exp2(x); };
  const auto reciprocal = [](float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  };
#pragma unroll
  for (int first = 0; first < kCount; first += kRun) {
    // The branch also keeps ptxas from starting on every logit at once, and spilling.
    if (column_step(first) >= columns) return;
#pragma unroll
    for (int value = first; value < first + kRun; ++value) {
      const float tanh = precise_tanh(logits[value], exp2, reciprocal);
      asm volatile("mul.f32 %0, %1, %2;" : "+f"(logits[value]) : "f"(tanh), "f"(softcap));
    }
  }
}

// A thread's elements of one row of a mask.
struct MaskRow {
  const char* first;
  int64_t stride;
  int columns;  // that exist, counted from the thread's first

  template <class Element>
  __device__ __forceinline__ Element read(int column) const {
    return column < columns ? __ldg(reinterpret_cast<const Element*>(first + column * stride))
                            : Element{};
  }
};

// The loads are a short loop, to keep the kernel small.
template <int kHalf, class T, int kCount>
__device__ __forceinline__ void hide_by_mask(T (&logits)[kCount], const MaskRow& row) {
  static_assert(kCount / 2 <= 32, "a bit for each logit of the row");
  uint32_t shown = 0;
#pragma unroll 4
  for (int at = kCount / 2 - 1; at >= 0; --at) {
    shown = 2 * shown + (row.read<uint8_t>(at / 2 * 8 + at % 2) != 0 ? 1 : 0);
  }
#pragma unroll
  for (int at = 0; at < kCount / 2; ++at) {
    if ((shown >> at & 1) == 0) logits[at / 2 * 4 + 2 * kHalf + at % 2] = kHidden<T>;
  }
}

template <int kHalf, int kCount>
__device__ __forceinline__ void add_biases(float (&logits)[kCount], const MaskRow& row,
                                           DType dtype) {
  const bool wide = dtype == DType::kFloat32;
  constexpr int kRun = 8;
  const char* element = row.first;
#pragma unroll
  for (int at = 0; at < kCount / 2; ++at) {
    const int column = at / 2 * 8 + at % 2;
    if (at % kRun == 0 && column >= row.columns) return;  // as in scale_logits()
    const uint32_t bits = ptx::load_half_or_word(element, wide, column < row.columns);
    const float bias = wide ? __uint_as_float(bits) : gpu::unpack_halves(dtype, bits).x;
    asm volatile(
        "{ .reg .pred hides; setp.eq.f32 hides, %1, 0fFF800000; add.f32 %0, %0, %1;"
        " @hides mov.f32 %0, %1; }"
        : "+f"(logits[at / 2 * 4 + 2 * kHalf + at % 2])
        : "f"(bias));
    element += (at % 2 == 0 ? 1 : 7) * row.stride;
  }
}

template <bool kScales, int kHalf, class T, int kCount>
__device__ __forceinline__ void apply_mask(T (&logits)[kCount], const EngineParams& params,
                                           const Work& work, const TileRules& rules,
                                           int first_row) {
  const ElementMask& mask = params.edits.mask;
  const Row place = params.row_of(work, first_row + row_of_half(kHalf));
  const MaskRow row{
      mask.elements.address(work.sequence, place.head, place.token, rules.begin + first_column()),
      mask.elements.strides[3], place.token < 0 ? 0 : rules.window.keys.end - first_column()};
  if constexpr (kScales) {
    if (mask.dtype != DType::kBool) return add_biases<kHalf>(logits, row, mask.dtype);
  }
  hide_by_mask<kHalf>(logits, row);
}

// `first_row` is the place of the warp's 16 rows in their tile. Without kScales a call has no soft
// cap and no floating mask.
template <bool kScales, bool /*kOnlyHides*/ = false, class T, int kCount>
__device__ __forceinline__ void apply_rules(T (&logits)[kCount], const EngineParams& params,
                                            const Work& work, const TileRules& rules, int steps,
                                            int first_row) {
  if constexpr (kScales) {
    if (steps & TileRules::kScale) scale_logits(logits, params.edits, rules.window.keys.end);
  }
  if (steps & TileRules::kMask) {
    apply_mask<kScales, 0>(logits, params, work, rules, first_row);
    apply_mask<kScales, 1>(logits, params, work, rules, first_row);
  }
  if (steps & TileRules::kHide) {
    const Window window = rules.window;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = params.schedule.tile.heads.quotient(first_row + row_of_half(half));
      hide_outside(logits, half, window.seen_by(query));
    }
  }
}

}  // namespace skiptile::attention
