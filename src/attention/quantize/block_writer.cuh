// Rounds a block of k and v that lies in shared memory, and writes it to the store.
#pragma once

#include "attention/forward/tile_io.cuh"
#include "attention/quantize/store.h"
#include "cuda/bytes.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/warp.cuh"

namespace skiptile::attention {

inline constexpr int kWriterWarps = kBlockKeys / 8;
inline constexpr int kWriterThreads = kWriterWarps * gpu::kWarpSize;

// Rows of keys that are not real hold zeros.
template <int kColumns>
struct KeyBlockTiles {
  gpu::SwizzledTile<kBlockKeys, kColumns> k;
  gpu::SwizzledTile<kBlockKeys, kColumns> v;
};

// Of each warp: the largest magnitude of each group of keys, and then of the values.
using BlockMaxima = float[kWriterWarps][kKeyGroups + 1];

// What ldmatrix gives a thread for a word of a cell. So a warp writes a cell at a time.
template <DType kType>
__device__ __forceinline__ float4 unpack_word(uint32_t low, uint32_t high) {
  const float2 first = gpu::unpack_halves<kType>(low);
  const float2 second = gpu::unpack_halves<kType>(high);
  return {first.x, first.y, second.x, second.y};
}

// All kWriterThreads of a block call this.
template <DType kType, int kColumns>
__device__ __forceinline__ void write_block(const KeyBlockTiles<kColumns>& tiles,
                                            uint64_t real_rows, const HeadChannels& channels,
                                            bool float8, BlockMaxima& maxima, uint8_t* block) {
  const BlockLayout layout{kColumns, float8};
  const int warp = threadIdx.x / gpu::kWarpSize;
  const int lane = lane_index();
  const auto store = [&](int cell_at, uint32_t word) {
    reinterpret_cast<uint32_t*>(block + cell_at)[lane] = word;
  };
  const auto for_key_words = [&](auto body) {
    const auto* means = reinterpret_cast<const float2*>(channels.key_means) + lane % 4;
#pragma unroll 4
    for (int chunk = 0; chunk < kColumns / 8; chunk += 4) {
      uint32_t parts[4];
      ptx::load_matrices(parts, ptx::shared_address(&tiles.k) +
                                    tiles.k.offset(8 * warp + lane % 8, chunk + lane / 8));
#pragma unroll
      for (int at = 0; at < 4; at += 2) {
        const float4 keys = unpack_word<kType>(parts[at], parts[at + 1]);
        const float2 low = means[4 * (chunk + at)];
        const float2 high = means[4 * (chunk + at + 1)];
        body(cell_offset(8 * warp, 8 * (chunk + at), kColumns),
             float4{keys.x - low.x, keys.y - low.y, keys.z - high.x, keys.w - high.y});
      }
    }
  };
  const auto for_value_words = [&](auto body) {
#pragma unroll
    for (int first = 0; first < kColumns / 8; first += kWriterWarps) {
      const int chunk = first + warp;
      const float inverse = 1 / channels.value_scales[8 * chunk + lane / 4];
#pragma unroll
      for (int key = 0; key < kBlockKeys; key += 32) {
        uint32_t parts[4];
        ptx::load_matrices_transposed(
            parts, ptx::shared_address(&tiles.v) + tiles.v.offset(key + lane, chunk));
#pragma unroll
        for (int at = 0; at < 4; at += 2) {
          body(layout.key_bytes() + cell_offset(8 * chunk, key + 8 * at, kBlockKeys),
               unpack_word<kType>(parts[at], parts[at + 1]), inverse);
        }
      }
    }
  };

  const bool is_real = (real_rows >> (8 * warp + lane / 4) & 1) != 0;
  const int group = group_of(lane / 4);
  float of_keys = 0;
  for_key_words([&](int, float4 keys) { of_keys = gpu::largest_magnitude(of_keys, keys); });
  of_keys = gpu::max_lanes<1, 8>(is_real ? of_keys : 0);
  if (lane % 8 == 0) maxima[warp][group] = of_keys;
  if (float8) {
    for_value_words([&](int at, float4 values, float inverse) {
      store(at, gpu::pack_float8(values, inverse));
    });
    if (warp < kBlockKeys / 16) {
      store(layout.key_bytes() + cell_offset(kColumns, 16 * warp, kBlockKeys),
            gpu::pack_float8({1, 1, 1, 1}, 1));
    }
  } else {
    float of_values = 0;
    for_value_words([&](int, float4 values, float inverse) {
      of_values = fmaxf(of_values, gpu::largest_magnitude(0, values) * inverse);
    });
    of_values = gpu::max_lanes(of_values);
    if (lane == 0) maxima[warp][kKeyGroups] = of_values;
  }
  __syncthreads();

  auto& scales = *reinterpret_cast<BlockScales*>(block + layout.scales_at());
  const auto scale_of = [&](int index) {
    return int8_scale(gpu::max_lanes<1, kWriterWarps>(maxima[lane % kWriterWarps][index]));
  };
  const float key_scale = scale_of(group);
  if (warp == 0 && lane % 8 == 0) scales.keys[group] = key_scale;
  const float factor = is_real ? 1 / key_scale : 0;
  for_key_words([&](int at, float4 keys) { store(at, gpu::pack_int8(keys, factor)); });
  if (float8) return;
  const float block_scale = scale_of(kKeyGroups);
  if (threadIdx.x == 0) scales.values = block_scale;
  for_value_words([&](int at, float4 values, float inverse) {
    // Two steps, because the product of the two inverses can overflow.
    const float4 even{values.x * inverse, values.y * inverse, values.z * inverse,
                      values.w * inverse};
    store(at, gpu::pack_int8(even, __frcp_rn(block_scale)) ^ kZeroByte * 0x01010101U);
  });
}

}  // namespace skiptile::attention
