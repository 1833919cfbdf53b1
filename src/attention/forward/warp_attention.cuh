// One warp's queries against tiles of keys, with mma.sync.
#pragma once

#include "attention/forward/tile_io.cuh"
#include "cuda/ptx/mma.cuh"

namespace skiptile::attention {

// A warp holds kStacks stacks of 16 queries. Two of them halve the reads of k and v.
template <DType kType, int kColumns, int kStacks, int kKeys>
struct WarpAttention {
  using KeyTileData = gpu::SwizzledTile<kKeys, kColumns>;

  float logits[kStacks][kKeys / 2];
  float sums[kStacks][kColumns / 2] = {};
  OnlineSoftmax<kType> softmax[kStacks];

  template <int kRows>
  __device__ __forceinline__ void multiply_keys(const gpu::SwizzledTile<kRows, kColumns>& queries,
                                                int first_row, const KeyTileData& keys) {
    const uint32_t q_at = ptx::shared_address(&queries) +
                          queries.offset(first_row + lane_index() % 16, lane_index() / 16);
    multiply_keys(keys, [&](uint32_t* a, int stack, int step) {
      ptx::load_matrices(a, queries.along(q_at, step) + stack * kStackBytes);
    });
  }

  // fetch(a, stack, step) gives the A operand for 16 columns of a stack's queries.
  template <class Fetch>
  __device__ __forceinline__ void multiply_keys(const KeyTileData& keys, Fetch fetch) {
    const int lane = lane_index();
    const uint32_t k_at =
        ptx::shared_address(&keys) + keys.offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int stack = 0; stack < kStacks; ++stack) {
#pragma unroll
      for (float& logit : logits[stack]) logit = 0;
    }
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      uint32_t a[kStacks][4];
#pragma unroll
      for (int stack = 0; stack < kStacks; ++stack) fetch(a[stack], stack, step);
#pragma unroll
      for (int group = 0; group < kKeys / 16; ++group) {
        uint32_t b[4];
        ptx::load_matrices(b, keys.along(k_at, step) + group * kStackBytes);
#pragma unroll
        for (int stack = 0; stack < kStacks; ++stack) {
          multiply_16(logits[stack] + 8 * group, a[stack], b);
        }
      }
    }
  }

  __device__ __forceinline__ void multiply_values(const KeyTileData& values, float log2_scale) {
    uint32_t weights[kStacks][kKeys / 4];
#pragma unroll
    for (int stack = 0; stack < kStacks; ++stack) {
      if (softmax[stack].weigh(logits[stack], log2_scale)) softmax[stack].rescale(sums[stack]);
      pack_weights<kType>(logits[stack], weights[stack]);
    }
    const uint32_t v_at =
        ptx::shared_address(&values) + values.offset(lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int group = 0; group < kKeys / 16; ++group) {
#pragma unroll
      for (int step = 0; step < kColumns / 16; ++step) {
        uint32_t b[4];
        ptx::load_matrices_transposed(b, values.along(v_at, step) + group * kStackBytes);
#pragma unroll
        for (int stack = 0; stack < kStacks; ++stack) {
          multiply_16(sums[stack] + 8 * step, weights[stack] + 4 * group, b);
        }
      }
    }
  }

 private:
  static constexpr int kStackBytes = 16 * KeyTileData::kRowBytes;

  __device__ __forceinline__ static void multiply_16(float* d, const uint32_t* a,
                                                     const uint32_t* b) {
    ptx::mma<kType>(d, a, b);
    ptx::mma<kType>(d + 4, a, b + 2);
  }
};

// Waits until the tile that the block last started to load is there, and the one before is free.
__device__ __forceinline__ void await_tile() {
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();
}

// Calls body(std::integral_constant) with the width of the tiles that hold a head.
template <class Body>
void with_tile_columns(int head_dim, Body&& body) {
  if (head_dim <= 64) {
    body(std::integral_constant<int, 64>{});
  } else if (head_dim <= 128) {
    body(std::integral_constant<int, 128>{});
  } else {
    body(std::integral_constant<int, 256>{});
  }
}

}  // namespace skiptile::attention
