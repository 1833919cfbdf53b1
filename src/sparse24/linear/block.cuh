// A block of the Hopper kernel: its shared memory, its tiles, and the threads that feed its ring.
#pragma once

#include "cuda/early_launch.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "sparse24/linear/fragment.cuh"
#include "sparse24/linear/plan.h"

namespace skiptile::sparse24 {

using ptx::kWarpgroupThreads;

struct LinearMaps {
  CUtensorMap x;
  CUtensorMap last_x;  // for a short last tile: TMA is slow to fill rows with zeros
  CUtensorMap out;     // for persistent blocks
};

struct alignas(1024) RingBarriers {
  static constexpr int kMaxStages = 32;

  ptx::Barrier full[kMaxStages];
  ptx::Barrier empty[kMaxStages];
  ptx::Barrier drained;    // every split is done with its ring
  ptx::Barrier delivered;  // their sums have come
};

// Shared memory holds the barriers, a persistent block's token scales and outgoing results, and the
// ring. Any other block collects sums where the ring was.
template <DType kType_, TileShape kShape>
struct Tiling {
  static constexpr DType kType = kType_;
  static constexpr int kConsumers = kShape.consumers;
  static constexpr int kOwnBands = kShape.consumer_bands;
  static constexpr int kTokens = kShape.tokens;
  static constexpr bool kPersistent = kShape.persistent;
  static constexpr int kBands = kShape.bands();
  static constexpr int kRows = kShape.rows();

  static constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
  // Warps that take the chunks in turn, because one can issue only about six in a microsecond. Two
  // consumers on a single tile are no faster for a second.
  static constexpr int kFeeders = kConsumers == 1 ? 4 : kPersistent ? 2 : 1;
  // A persistent block takes the registers of a whole warpgroup of producers.
  static constexpr int kThreads =
      kConsumerThreads + (kPersistent ? kWarpgroupThreads : 32 * kFeeders);

  static constexpr int kChunkBytes = layout_of(kType).bytes();
  static constexpr int kXBytes = 128 * kTokens;
  static constexpr int kStageBytes = round_up(kXBytes + kBands * kChunkBytes, 1024);
  static constexpr int kOutgoingTokens = kTokens % 64 == 0 && kTokens > 128 ? 64 : kTokens;
  static constexpr int kOutgoingBytes = kPersistent ? 128 * kOutgoingTokens : 0;
  static constexpr bool kFp8 = kType == DType::kFloat8E4M3;
  static constexpr int kScaleBytes = kPersistent && kFp8 ? round_up(4 * kTokens, 1024) : 0;
  static constexpr int kOutgoingOffset = sizeof(RingBarriers) + kConsumers * kScaleBytes;
  static constexpr int kRingOffset = kOutgoingOffset + kConsumers * kOutgoingBytes;
  static constexpr int kSumBytes =
      kPersistent ? 0 : (kTokens / 8 + Schedule::kMaxSplits - 1) * kConsumerThreads * 16;

  using Sums = float[kOwnBands][kTokens / 2];

  __device__ static constexpr TileShape shape() {
    return {kConsumers, kOwnBands, kTokens, kPersistent};
  }
};

// What a block's roles have in common.
template <class T>
struct Block {
  const LinearParams& params;
  const Schedule& schedule;
  RingBarriers& barriers;
  Seat seat;
  int first_chunk;
  int end_chunk;

  __device__ Block(const LinearParams& params, const Schedule& schedule)
      : params(params),
        schedule(schedule),
        barriers(gpu::shared_storage<RingBarriers>()),
        seat(schedule, blockIdx.x % schedule.cluster_blocks()),
        first_chunk(T::kPersistent ? 0 : seat.first_chunk(schedule, params.weight.chunks)),
        end_chunk(T::kPersistent ? params.weight.chunks
                                 : seat.first_chunk(schedule, params.weight.chunks, 1)) {}

  __device__ uint32_t shared(int offset) const { return ptx::shared_address(&barriers) + offset; }
  __device__ uint32_t stage(int index) const {
    return shared(T::kRingOffset + index * T::kStageBytes);
  }
  __device__ uint32_t token_scales(int group) const {
    return shared(sizeof(RingBarriers) + group * T::kScaleBytes);
  }
  __device__ uint32_t outgoing(int group) const {
    return shared(T::kOutgoingOffset + group * T::kOutgoingBytes);
  }
  __device__ int first_job() const { return blockIdx.x / schedule.cluster_blocks(); }
  __device__ TileOrigin origin(int job) const { return seat.origin(schedule, T::shape(), job); }

  __device__ int tokens_from(TileOrigin origin) const {
    return lesser(int{T::kTokens}, params.tokens - origin.token);
  }

  // Bands in the padding repeat the last one, and their results are dropped.
  __device__ const std::byte* chunk(int band, int index) const {
    return params.weight.chunk(lesser(band, params.weight.bands - 1), index);
  }

  template <class Body>
  __device__ __forceinline__ void for_tiles(const Body& body) const {
    if constexpr (T::kPersistent) {
      const int clusters = gridDim.x / schedule.cluster_blocks();
      for (int job = first_job(); job < schedule.jobs(); job += clusters) body(origin(job));
    } else {
      body(origin(first_job()));
    }
  }
};

// L2 is coherent, so this may run while the kernel ahead still writes.
template <class T>
__device__ void prefetch_weights(const Block<T>& block) {
  constexpr int kChunks = T::kPersistent ? 4 : 16 / T::kBands;
  const int chunks = lesser(kChunks, block.end_chunk - block.first_chunk);
  const int first_band = block.origin(block.first_job()).band;
  for (int band = first_band; band < first_band + T::kBands; ++band) {
    ptx::prefetch_run(block.chunk(band, block.first_chunk), chunks * T::kChunkBytes);
  }
}

// Teammates take turns to load x. The rows after the last token keep whatever they held, which
// reaches only sums that are dropped.
template <class T>
__device__ void feed_ring(const Block<T>& block, const LinearMaps& maps, int feeder) {
  const Schedule& schedule = block.schedule;
  ptx::RingPosition position;
  unsigned turn = 0;
  block.for_tiles([&](TileOrigin origin) {
    const int tokens = block.tokens_from(origin);
    const CUtensorMap& x = tokens == block.tokens_from({}) ? maps.x : maps.last_x;
#pragma unroll 1
    for (int chunk = block.first_chunk; chunk < block.end_chunk;
         ++chunk, position.advance(schedule.stages)) {
      if (T::kFeeders > 1 && turn++ % T::kFeeders != feeder) continue;
      block.barriers.empty[position.stage].wait(position.parity ^ 1);
      ptx::Barrier& full = block.barriers.full[position.stage];
      full.arrive_expecting(128 * tokens + T::kBands * T::kChunkBytes);
      const uint32_t stage = block.stage(position.stage);
#pragma unroll
      for (int band = 0; band < T::kBands; ++band) {
        ptx::load_run(stage + T::kXBytes + band * T::kChunkBytes,
                      block.chunk(origin.band + band, chunk), T::kChunkBytes, full);
      }
      if (schedule.team_blocks == 1) {
        ptx::load_box(stage, x, full, 64 * chunk, origin.token, 0, 0);
      } else if ((chunk & 1) == block.seat.member) {
        ptx::share_box(stage, x, full, 64 * chunk, origin.token, 0b11);
      }
    }
  });
  gpu::let_next_kernel_start();
}

}  // namespace skiptile::sparse24
