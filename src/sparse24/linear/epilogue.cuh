// The two ways in which the Hopper kernel's sums become results.
#pragma once

#include "cuda/packet.cuh"
#include "cuda/ptx/cluster.cuh"
#include "sparse24/linear/block.cuh"

namespace skiptile::sparse24 {

// Starts to copy a tile's token scales for send_tile(). No register holds them meanwhile.
template <class T>
__device__ __forceinline__ void fetch_token_scales(const Block<T>& block, TileOrigin origin,
                                                   int group) {
  const LinearParams& params = block.params;
  for (int at = threadIdx.x % kWarpgroupThreads; at < T::kTokens; at += kWarpgroupThreads) {
    const uint32_t to = block.token_scales(group) + 4 * at;
    if (params.x_scale.data == nullptr) {
      *static_cast<float*>(__cvta_shared_to_generic(to)) = 1;
    } else {
      const int token = lesser(origin.token + at, params.tokens - 1);
      ptx::copy_word_async(
          to, static_cast<const float*>(params.x_scale.data) + token * params.x_scale.stride);
    }
  }
  ptx::commit_copies();
}

// Transposes a warpgroup's results into shared memory, from where TMA stores them while the next
// tile is under way.
template <class T, DType kOutType>
__device__ __forceinline__ void send_tile(const Block<T>& block, const CUtensorMap& out,
                                          TileOrigin origin, int group, typename T::Sums& sums) {
  const int warp = threadIdx.x / gpu::kWarpSize % 4;
  const int lane = threadIdx.x % gpu::kWarpSize;
  const bool sends = threadIdx.x % kWarpgroupThreads == 0;
  const uint32_t outgoing = block.outgoing(group);
  const uint32_t own =
      outgoing + gpu::SwizzledTile<8, 64>::offset(lane % 8, 2 * warp + lane / 8 % 2);
  const auto* scales =
      static_cast<const float2*>(__cvta_shared_to_generic(block.token_scales(group))) + lane % 4;
  if (T::kFp8) ptx::wait_for_copies<0>();
#pragma unroll
  for (int band = 0; band < T::kOwnBands; ++band) {
    const int first_row = (origin.band + group * T::kOwnBands + band) * GpuLayout::kRows;
    const RowTerms upper = block.params.row_terms(first_row + 16 * warp + lane / 4);
    const RowTerms lower = block.params.row_terms(first_row + 16 * warp + lane / 4 + 8);
#pragma unroll
    for (int first = 0; first < T::kTokens; first += T::kOutgoingTokens) {
      if (sends) ptx::wait_for_store_reads();
      ptx::named_barrier_sync(1 + group, kWarpgroupThreads);
#pragma unroll
      for (int token = 0; token < T::kOutgoingTokens; token += 8) {
        const float* four = sums[band] + (first + token) / 2;
        const auto [even, odd] = T::kFp8 ? scales[(first + token) / 2] : float2{1, 1};
        ptx::store_matrices_transposed(
            own + 128 * token,
            gpu::pack_halves<kOutType>(upper.apply(four[0], even), upper.apply(four[1], odd)),
            gpu::pack_halves<kOutType>(lower.apply(four[2], even), lower.apply(four[3], odd)));
      }
      ptx::fence_for_async_reads();
      ptx::named_barrier_sync(1 + group, kWarpgroupThreads);
      if (sends) ptx::store_box(out, outgoing, first_row, origin.token + first);
    }
  }
}

__device__ __forceinline__ void store_four(const LinearParams& params, int token, int row,
                                           const float (&results)[4]) {
  if (params.vector_out && params.out.dtype != DType::kFloat32 && row < params.weight.rows) {
    const auto pair = [&](int at) {
      return params.out.dtype == DType::kBFloat16
                 ? gpu::pack_halves<DType::kBFloat16>(results[at], results[at + 1])
                 : gpu::pack_halves<DType::kFloat16>(results[at], results[at + 1]);
    };
    *reinterpret_cast<uint2*>(params.out.at<uint16_t>(0, token, row)) = {pair(0), pair(2)};
  } else {
#pragma unroll
    for (int at = 0; at < 4; ++at) params.store(token, row + at, results[at]);
  }
}

// Each split adds up a share of the tile from all the splits' shared memory, in a fixed order. A
// thread takes four rows, whose terms are `terms`, of several tokens.
template <class T>
__device__ void add_splits(const Block<T>& block, TileOrigin origin, const RowTerms (&terms)[4]) {
  constexpr int kQuads = T::kRows / 4;
  constexpr int kTokensAtOnce = T::kConsumerThreads / kQuads;
  constexpr int kBatch = lesser(4, T::kTokens / kTokensAtOnce);
  const Schedule& schedule = block.schedule;
  const int own_row = threadIdx.x % kQuads * 4;
  const int tokens = lesser(int{T::kTokens}, block.params.tokens - origin.token);
  const int stride = kTokensAtOnce * schedule.splits;
  for (int first = kTokensAtOnce * block.seat.split + threadIdx.x / kQuads; first < tokens;
       first += kBatch * stride) {
    float4 totals[kBatch] = {};
#pragma unroll 2
    for (int split = 0; split < schedule.splits; ++split) {
      const uint32_t sums = ptx::peer_address(block.stage(0) + 4 * own_row, split);
      float4 parts[kBatch] = {};
#pragma unroll
      for (int at = 0; at < kBatch; ++at) {
        const int token = first + at * stride;
        if (token < tokens) parts[at] = ptx::load_from_peer(sums + 4 * token * T::kSumPitch);
      }
#pragma unroll
      for (int at = 0; at < kBatch; ++at) {
        totals[at] = {totals[at].x + parts[at].x, totals[at].y + parts[at].y,
                      totals[at].z + parts[at].z, totals[at].w + parts[at].w};
      }
    }
#pragma unroll
    for (int at = 0; at < kBatch; ++at) {
      if (first + at * stride >= tokens) break;
      const int token = origin.token + first + at * stride;
      const float scale = block.params.token_scale(token);
      store_four(block.params, token, origin.band * GpuLayout::kRows + own_row,
                 {terms[0].apply(totals[at].x, scale), terms[1].apply(totals[at].y, scale),
                  terms[2].apply(totals[at].z, scale), terms[3].apply(totals[at].w, scale)});
    }
  }
}

}  // namespace skiptile::sparse24
