// What the roles of a Hopper block share.
#pragma once

#include "attention/forward/hopper.cuh"
#include "attention/forward/hopper/quantised_tiles.cuh"
#include "attention/forward/tile_rules.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/swizzled_tile.cuh"
#include "cuda/warp.cuh"

namespace skiptile::attention::hopper {

using gpu::uniform;
using ptx::Barrier;
using ptx::kWarpgroupThreads;

// An entry of a table of tilings. `Rules` says what a loader tells the consumers about a tile.
template <HopperTiling kEntry, KeyFormat kFormat = KeyFormat::kOwn, class Rules_ = TileRules>
struct Tiling {
  using Rules = Rules_;
  static constexpr bool kQuantised = kFormat == KeyFormat::kQuantised;
  static constexpr bool kWidens = kFormat == KeyFormat::kFloat8;
  static constexpr int kHeadDim = kEntry.head_dim;
  static constexpr int kValueDim = kEntry.value_dim;
  static constexpr int kConsumers = kEntry.consumers;
  static constexpr int kKeys = kEntry.keys;
  static constexpr int kKeyStages = kEntry.k_stages;
  static constexpr int kValueStages = kEntry.v_stages;
  static constexpr int kQueryBuffers = kEntry.q_buffers;
  static constexpr bool kQInRegisters = kEntry.has(HopperTiling::kQInRegisters);
  static constexpr bool kScales = kEntry.has(HopperTiling::kScales);
  static constexpr int kRows = kEntry.rows();
  static constexpr int kBlocksPerMultiprocessor = kEntry.blocks_per_multiprocessor();
  static_assert(kValueDim <= kHeadDim, "the output leaves through the tile of q");

  // Before CUDA 12.8, chaining spills.
  static constexpr bool kChainsJobs =
      kEntry.has(HopperTiling::kChainsJobs) && CUDA_VERSION >= 12080;
  static_assert(!kChainsJobs || (kQueryBuffers == 2 && !kQInRegisters), "both jobs need their q");
  static constexpr bool kTakesTurns =
      kQuantised ? kEntry.has(HopperTiling::kTakesTurns) : kConsumers > 1;
  static constexpr int kConsumerWarps = 4 * kConsumers;
  static constexpr int kThreads = (1 + kConsumers + kWidens) * kWarpgroupThreads;
  static constexpr bool kSharesRegisters = kThreads * kBlocksPerMultiprocessor > 256;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40;
  static constexpr int kWidenerRegisters = 56;
  static constexpr int kConsumerRegisters = kWidens           ? (kConsumers == 2 ? 208 : 248)
                                            : kConsumers == 3 ? 160
                                            : kConsumers == 2 ? 232
                                                              : 216;

  using QueryTile = gpu::SwizzledTile<kRows, round_up(kHeadDim, 64)>;
  using KeyTileData = std::conditional_t<kQuantised, QuantisedKeyTile<kKeys, kHeadDim>,
                                         gpu::SwizzledTile<kKeys, round_up(kHeadDim, 64)>>;
  using ValueTileData = std::conditional_t<kQuantised, QuantisedValueTile<kKeys, kValueDim>,
                                           gpu::SwizzledTile<kKeys, round_up(kValueDim, 64)>>;
};

// In 8 bits consumers are short of issue slots, which a waiting producer should leave to them.
template <class T>
__device__ __forceinline__ void await_job_step(Barrier& barrier, uint32_t parity) {
  T::kQuantised || T::kWidens ? barrier.doze_until<300>(parity) : barrier.sleep_until(parity);
}
template <class T>
__device__ __forceinline__ void await_stage(Barrier& barrier, uint32_t parity) {
  T::kQuantised ? barrier.doze_until<T::kKeys * T::kConsumers / 2>(parity) : barrier.wait(parity);
}

// Enough that the loaders can run into the next job while the last is still being stored.
inline constexpr int kJobSlots = 3;

// A block draws its next job this many tiles before it needs it. Any sooner, it would take work
// that an idle block could have had.
inline constexpr int kLeadTiles = 16;

// A job on its way through a block.
struct Job {
  Work work;
  int key_tiles;     // -1 ends the block
  bool staged_only;  // the storer sends its rows out
  Barrier planned;
  Barrier has_queries;
  Barrier ending;  // its last tiles are being loaded
  Barrier staged;  // the consumers have finished it
  Barrier done;    // so have the loaders, the storer and any widener
};

template <int kStages_>
struct RingBarriers {
  static constexpr int kStages = kStages_;

  Barrier narrow[kStages];  // e4m3 has come, and is yet to be widened
  Barrier full[kStages];
  Barrier empty[kStages];

  __device__ void init(bool widens, int writers, int readers) {
    for (int stage = 0; stage < kStages; ++stage) {
      // Each lane of the loader arrives, or racecheck would not order its cleaning of rows.
      if (widens) narrow[stage].init(gpu::kWarpSize);
      full[stage].init(widens ? kWarpgroupThreads : writers);
      empty[stage].init(readers);
    }
  }
};

// Counts the jobs of a block.
template <class T>
struct JobPosition : ptx::RingPosition<kJobSlots> {
  uint32_t buffer = 0;  // of q

  __device__ static JobPosition after(unsigned jobs) {
    return {{jobs % kJobSlots, jobs / kJobSlots % 2}, jobs % T::kQueryBuffers};
  }
  __device__ void advance() {
    RingPosition::advance();
    buffer ^= T::kQueryBuffers - 1;
  }
  // Before the first job, the phase is one that passes at once.
  __device__ JobPosition previous() const {
    return {{stage == 0 ? kJobSlots - 1 : stage - 1, stage == 0 ? parity ^ 1 : parity},
            buffer ^ (T::kQueryBuffers - 1)};
  }
};

template <class T>
struct Storage {
  typename T::QueryTile q[T::kQueryBuffers];
  typename T::KeyTileData k[T::kKeyStages];
  typename T::ValueTileData v[T::kValueStages];
  std::conditional_t<T::kQuantised, RoundedQueries<T::kRows, T::kHeadDim>, char> rounded_q;
  typename T::Rules rules[T::kKeyStages];
  RingBarriers<T::kKeyStages> k_ring;
  RingBarriers<T::kValueStages> v_ring;
  Barrier landed;  // a tile of v that its loader has yet to clean
  Job jobs[kJobSlots];

  __device__ void init_barriers() {
    for (Job& job : jobs) {
      job.planned.init(1);
      job.has_queries.init(gpu::kWarpSize);
      job.ending.init(1);
      job.staged.init(T::kConsumerWarps * (T::kQuantised ? gpu::kWarpSize : 1));
      job.done.init(3 * gpu::kWarpSize + T::kWidens * kWarpgroupThreads);
    }
    k_ring.init(T::kWidens, T::Rules::kWriters, T::kConsumers * kWarpgroupThreads);
    v_ring.init(T::kWidens, 1, T::kConsumers * kWarpgroupThreads);
    landed.init(1);
    ptx::fence_for_async_reads();
  }
};

}  // namespace skiptile::attention::hopper
