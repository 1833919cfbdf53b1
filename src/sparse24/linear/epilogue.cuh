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

// A thread's sums for eight tokens: two tokens of an upper row, and of a lower one.
template <class T>
__device__ __forceinline__ void store_run(const LinearParams& params, int first_token, int warp_row,
                                          const RowTerms (&terms)[2], float4 sums) {
  const int lane = threadIdx.x % gpu::kWarpSize;
  const int token = first_token + lane % 4 * 2;
  const float even = T::kFp8 ? params.token_scale(token) : 1;
  const float odd = T::kFp8 ? params.token_scale(token + 1) : 1;
  const float results[] = {terms[0].apply(sums.x, even), terms[0].apply(sums.y, odd),
                           terms[1].apply(sums.z, even), terms[1].apply(sums.w, odd)};
  if (!params.vector_out || params.out.dtype == DType::kFloat32) {
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      params.store(token + at % 2, warp_row + lane / 4 + at / 2 * 8, results[at]);
    }
    return;
  }
  uint32_t upper, lower;
  gpu::with_half_type(params.out.dtype, [&](auto type) {
    upper = ptx::transposed(gpu::pack_halves<type.value>(results[0], results[1]));
    lower = ptx::transposed(gpu::pack_halves<type.value>(results[2], results[3]));
  });
  // Neighbours trade, so that each has four rows of one token.
  const bool takes_lower = lane % 2 != 0;
  const uint32_t theirs = __shfl_xor_sync(gpu::kAllLanes, takes_lower ? upper : lower, 1);
  const int row = warp_row + lane % 2 * 8 + lane / 2 % 2 * 4;
  if (first_token + lane / 4 < params.tokens && row < params.weight.rows) {
    *reinterpret_cast<uint2*>(params.out.at<uint16_t>(0, first_token + lane / 4, row)) =
        takes_lower ? uint2{theirs, lower} : uint2{upper, theirs};
  }
}

// The splits of K own the tile's runs of eight tokens in turn. Each thread sends its sums to the
// same thread of their owner, which adds them in a fixed order.
template <class T>
__device__ __forceinline__ void add_splits(const Block<T>& block, TileOrigin origin, int warp_row,
                                           const RowTerms (&terms)[2],
                                           const float (&sums)[T::kTokens / 2]) {
  constexpr int kRunBytes = 16 * T::kConsumerThreads;
  const int splits = block.schedule.splits;
  const int own = block.seat.split;
  const int runs = ceil_div(block.tokens_from(origin), 8);
  const int lane = threadIdx.x % gpu::kWarpSize;
  RingBarriers& barriers = block.barriers;
  if (lane < splits) ptx::arrive_at_peer(ptx::peer_address(barriers.drained.address(), lane));
  const uint32_t inbox = block.stage(0) + 16 * threadIdx.x;  // [own runs, splits]
  const auto at = [](uint32_t address) {
    return static_cast<float4*>(__cvta_shared_to_generic(address));
  };
  barriers.drained.wait(0);

  uint32_t place = inbox + own * kRunBytes;
  int owner = 0;
  int own_runs = 0;
#pragma unroll
  for (int run = 0; run < T::kTokens / 8; ++run) {
    const float* four = sums + 4 * run;
    if (run < runs && owner == own) {
      *at(place) = {four[0], four[1], four[2], four[3]};
      ++own_runs;
    } else if (run < runs) {
      ptx::send_to_peer(ptx::peer_address(place, owner), four,
                        ptx::peer_address(barriers.delivered.address(), owner));
    }
    if (++owner == splits) {
      owner = 0;
      place += splits * kRunBytes;
    }
  }
  if (threadIdx.x == 0) barriers.delivered.arrive_expecting(own_runs * (splits - 1) * kRunBytes);
  barriers.delivered.wait(0);

#pragma unroll 2
  for (int run = 0; run < own_runs; ++run) {
    const uint32_t parts = inbox + run * splits * kRunBytes;
    float4 total = *at(parts);
#pragma unroll
    for (int split = 1; split < Schedule::kMaxSplits; ++split) {
      if (split >= splits) break;
      const float4 part = *at(parts + split * kRunBytes);
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    store_run<T>(block.params, origin.token + 8 * (run * splits + own), warp_row, terms, total);
  }
}

}  // namespace skiptile::sparse24
