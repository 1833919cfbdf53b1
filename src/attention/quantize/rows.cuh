// A warp's 16 rows in a call in 8 bits: how q comes in, what adds up, and how that leaves.
#pragma once

#include "attention/forward/row_tile.cuh"
#include "attention/quantize/weights.cuh"

namespace skiptile::attention {

template <int kRows, int kColumns>
struct alignas(kCellBytes) CellTile {
  uint8_t bytes[kRows * kColumns];
};

template <int kRows, int kColumns>
struct RoundedQueries {
  CellTile<kRows, kColumns> cells;
  RowScale scales[kRows];
};

// Rounds each row to int8. Its product with the mean key goes back into its logits.
template <int kRows, int kColumns>
__device__ __forceinline__ void round_queries(const EngineParams& params, const Work& work,
                                              const gpu::SwizzledTile<kRows, kColumns>& q,
                                              RoundedQueries<kRows, kColumns>& rounded,
                                              int first_row) {
  const int lane = gpu::fresh_thread_index() % gpu::kWarpSize;
  const uint32_t at = ptx::shared_address(&q) + q.offset(first_row + lane % 16, lane / 16);
  const auto for_words = [&](auto body) {
#pragma unroll 4
    for (int step = 0; step < kColumns / 16; ++step) {
      uint32_t parts[4];
      ptx::load_matrices(parts, q.along(at, step));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float2 low = gpu::unpack_halves(params.dtype, parts[half]);
        const float2 high = gpu::unpack_halves(params.dtype, parts[2 + half]);
        body(16 * step, half, float4{low.x, low.y, high.x, high.y});
      }
    }
  };
  const float* means = params.channels_of(work.sequence, work.kv_head).key_means + first_column();
  float largest[2] = {};
  float offsets[2] = {};
  for_words([&](int channel, int half, float4 values) {
    const float2 low = *reinterpret_cast<const float2*>(means + channel);
    const float2 high = *reinterpret_cast<const float2*>(means + channel + 8);
    largest[half] = gpu::largest_magnitude(largest[half], values);
    offsets[half] += values.x * low.x + values.y * low.y + values.z * high.x + values.w * high.y;
  });
  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const RowScale row{int8_scale(gpu::max_lanes<1, 4>(largest[half])),
                       gpu::sum_lanes<1, 4>(offsets[half])};
    if (first_column() == 0) rounded.scales[first_row + row_of_half(half)] = row;
    factors[half] = __fdividef(1, row.scale);
  }
  for_words([&](int channel, int half, float4 values) {
    auto* cell = rounded.cells.bytes + cell_offset(first_row + 8 * half, channel, kColumns);
    reinterpret_cast<uint32_t*>(cell)[lane] = gpu::pack_int8(values, factors[half]);
  });
  __syncwarp();
}

// Starts to load the result over the near keys, if there is one, into the rows that q has left.
template <class Tile>
__device__ __forceinline__ void fetch_near_rows(const EngineParams& params, const Work& work,
                                                Tile& tile, int first_row) {
  if (!params.adds_near_keys(work)) return;
  load_rows<gpu::kWarpSize, 1, 16>(
      tile, params.out, params.shape.value_dim, false, lane_index(),
      [&](int row) {
        const Row place = params.row_of(work, row);
        return RowPlace{params.out.offset(work.batch, place.token, place.head), place.token >= 0};
      },
      first_row);
  ptx::commit_copies();
}

// A tile's product with v is added in fp32, with the weight of the tile's peak. So the tensor cores
// add up few terms, and 8 bits need span one tile's weights only.
template <class Coder, int kColumns>
class QuantisedSums {
 public:
  // `rows` are the warp's.
  __device__ __forceinline__ void start(const EngineParams& params, const RowScale* rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowScale row = peaks_to_logits(params, rows[row_of_half(half)]);
      // Neither zero nor infinite, but NaN if q or the mean key is not finite.
      octaves[half] =
          fmaf(row.offset, 0,
               Coder::kOctave * clamped(row.scale * params.log2_scale, 0x1p-120F, 0x1p100F));
    }
  }

  // Comes before a tile's add() and add_weights(). The origin moves only when it must.
  __device__ __forceinline__ void weigh(const float (&peaks)[2]) {
    constexpr float kHeadroom = 30 * Coder::kOctave;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors_[half] = (peaks[half] - weights_[half].origin) * octaves[half];
    }
    if (__any_sync(gpu::kAllLanes, fmaxf(factors_[0], factors_[1]) > kHeadroom)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool due = factors_[half] > kHeadroom;
        const LogSum peak{due ? peaks[half] : weights_[half].origin, 0};
        const float shrink = weights_[half].add(peak, octaves[half] / Coder::kOctave).own;
        if (due) factors_[half] = 0;
#pragma unroll
        for (int value = 0; value < kColumns / 2; ++value) {
          if (half_of(value) == half) multiply_in_place(sums_[value], shrink);
        }
        zeros_[half] *= shrink;
      }
    }
#pragma unroll
    for (float& factor : factors_) factor = fast_exp2(factor / Coder::kOctave);
  }

  // The accumulators from `first` on.
  template <int kCount>
  __device__ __forceinline__ void add(int first, const float* products) {
#pragma unroll
    for (int value = 0; value < kCount; ++value) {
      add_in_place(sums_[first + value], products[value], factors_[half_of(value)]);
    }
  }
  // From the product with ones.
  template <class T>
  __device__ __forceinline__ void add_weights(const T* products) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weights_[half].total = fmaf(products[2 * half], factors_[half], weights_[half].total);
    }
  }

  // For a block of unsigned values, after add_weights(): add() then takes integers as subnormals.
  __device__ __forceinline__ void expect_integers(float scale, const int* weight_sums) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors_[half] *= scale * kLift;
      zeros_[half] =
          fmaf(__int_as_float(kZeroByte * weight_sums[2 * half]), factors_[half], zeros_[half]);
    }
  }

  // As store_rows() when it only stages, after fetch_near_rows().
  template <class Tile>
  __device__ __forceinline__ void store(const EngineParams& params, const Work& work,
                                        const RowScale* rows, Tile& tile, int first_row) {
    const int lane = gpu::fresh_thread_index() % gpu::kWarpSize;
    const bool adds_near = params.adds_near_keys(work);
    LogSum weights[2];
    LogSum::Shrink shrinks[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane / 4 + 8 * half;
      const auto [scale, offset] = peaks_to_logits(params, rows[row]);
      const auto [origin, total] = weights_[half];
      weights[half] = total == 0 ? LogSum::empty()
                                 : LogSum{fmaf(origin, scale, offset), total * (1 / Coder::kTop)};
      shrinks[half] = {1, 0};
      if (adds_near) {
        shrinks[half] = weights[half].add(params.near_weights(work.batch, params.row_of(work, row)),
                                          params.log2_scale);
      }
      shrinks[half].own *= kIntegers ? 1 / (kLift * kLeastFloat * Coder::kTop) : 1 / Coder::kTop;
    }
    const float* scales =
        params.channels_of(work.sequence, work.kv_head).value_scales + lane % 4 * 2;
#pragma unroll
    for (int value = 0; value < kColumns / 2; value += 4) {
      const float2 pair = *reinterpret_cast<const float2*>(scales + column_step(value));
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        float& sum = sums_[value + at];
        if (kIntegers) sum -= zeros_[half_of(at)];
        multiply_in_place(sum, shrinks[half_of(at)].own);
        multiply_in_place(sum, at % 2 == 0 ? pair.x : pair.y);
      }
    }
    if (adds_near) add_near_rows(params.dtype, tile, first_row + lane % 16, lane / 16, shrinks);
    gpu::with_half_type(params.dtype, [&](auto type) {
      store_rows<type.value>(params, work, weights, sums_, tile, first_row, true);
    });
  }

  float octaves[2];  // from each row's peaks to the coder's exponents

 private:
  static constexpr bool kIntegers = std::is_same_v<Coder, LinearCoder>;
  static constexpr float kLift = 0x1p64F;  // keeps the sums of subnormals normal

  __device__ __forceinline__ static RowScale peaks_to_logits(const EngineParams& params,
                                                             RowScale row) {
    return params.edits.scales ? RowScale{1, 0} : row;
  }

  template <class Tile>
  __device__ __forceinline__ void add_near_rows(DType dtype, const Tile& tile, int row, int chunk,
                                                const LogSum::Shrink (&shrinks)[2]) {
    ptx::wait_for_copies<0>();
    __syncwarp();
    const uint32_t at = ptx::shared_address(&tile) + tile.offset(row, chunk);
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      uint32_t parts[4];
      ptx::load_matrices(parts, tile.along(at, step));
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const float2 near = gpu::unpack_halves(dtype, parts[part]);
        add_in_place(sums_[8 * step + 2 * part], near.x, shrinks[part % 2].other);
        add_in_place(sums_[8 * step + 2 * part + 1], near.y, shrinks[part % 2].other);
      }
    }
  }

  LogSum weights_[2] = {LogSum::empty(), LogSum::empty()};  // with a peak as the origin
  float sums_[kColumns / 2] = {};
  float zeros_[2] = {};  // what the sums would be if every value were zero
  float factors_[2];
};

}  // namespace skiptile::attention
