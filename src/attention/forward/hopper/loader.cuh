// A warp that walks the key tiles of each job, and feeds the ring of K or of V.
#pragma once

#include "attention/forward/hopper/storage.cuh"
#include "cuda/early_launch.cuh"
#include "cuda/ptx/tma.cuh"

namespace skiptile::attention::hopper {

// e4m3 fills the first half of the panels.
template <bool kFloat8 = false, class Tile>
__device__ __forceinline__ void load_panels(Tile& tile, int row, const CUtensorMap& map,
                                            Barrier& arrived, int3 at, bool read_once) {
  const uint32_t to = ptx::shared_address(&tile) + row * Tile::kRowBytes;
  const auto load_with = [&](auto load) {
#pragma unroll
    for (int panel = 0; panel < ceil_div(Tile::kPanels, kFloat8 ? 2 : 1); ++panel) {
      load(to + panel * Tile::kPanelBytes, map, arrived, panel * Tile::kPanelColumns, at.x, at.y,
           at.z);
    }
  };
  if (read_once) {
    load_with([](auto&&... box) { ptx::stream_box(box...); });
  } else {
    load_with([](auto&&... box) { ptx::load_box(box...); });
  }
}

template <class T, class Tile>
__device__ constexpr int loaded_bytes() {
  if constexpr (T::kQuantised) {
    return Tile::kLoadedBytes;
  } else {
    return ceil_div(Tile::kPanels, T::kWidens ? 2 : 1) * Tile::kPanelBytes;
  }
}

// Where a lane's box of a tile lies. A page that the tile does not need is -1, which reads as
// zeros.
__device__ __forceinline__ Paging::Slot box_slot(const EngineParams& params, const Work& work,
                                                 const KeyTile& tile, Interval rows) {
  if (!params.paged()) return {work.batch, tile.begin};
  const Interval needed = tile.window.keys;
  if (rows.end <= needed.begin || rows.begin >= needed.end) return {-1, 0};
  return params.paged_slot(work, tile.begin + rows.begin);
}

template <int kKeys, class Tile>
__device__ __forceinline__ void clear_hidden_rows(Tile& data, const EngineParams& params,
                                                  const Work& work, const KeyTile& tile) {
#pragma unroll 1
  for (int row = lane_index(); row < kKeys; row += gpu::kWarpSize) {
    if (!is_masked_out(params, work, tile, row)) continue;
#pragma unroll 4
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) data.chunk(row, chunk) = {};
  }
  ptx::fence_for_async_reads();
}

// Into L2, which the kernel ahead may still write.
template <int kKeys, class Tile>
__device__ __forceinline__ void prefetch_first_tiles(const CUtensorMap& map, const Job& job) {
  constexpr int kTiles = 2;
  const int tile = lane_index() / Tile::kPanels;
  if (tile >= lesser(job.key_tiles, kTiles)) return;
  const Work& work = job.work;
  ptx::prefetch_box(map, lane_index() % Tile::kPanels * Tile::kPanelColumns,
                    work.runs[0].first_key + tile * kKeys, work.kv_head, work.batch);
}

// Or a consumer would wait for L2 as it starts a job, and again as it ends it.
__device__ __forceinline__ void prefetch_channels(const EngineParams& params, const Work& work) {
  constexpr int kLaneBytes = sizeof(HeadChannels) / gpu::kWarpSize;
  const auto* own =
      reinterpret_cast<const char*>(&params.channels_of(work.sequence, work.kv_head)) +
      lane_index() * kLaneBytes;
  ptx::prefetch_to_l1(own);
  ptx::prefetch_to_l1(own + kLaneBytes / 2);
}

template <class T, Operand kOperand>
class Loader {
 public:
  __device__ Loader(const EngineParams& params, const TensorMaps& maps, const HopperParams& launch,
                    Storage<T>& shared)
      : params_(params), maps_(maps), launch_(launch), shared_(shared) {}

  __device__ __forceinline__ void run() {
    if constexpr (!T::kQuantised) {
      const CUtensorMap& map = maps_.keys[0][kOperand];
      if (lane_index() == 0) ptx::prefetch_map(map);
      shared_.jobs[0].planned.wait(0);
      if (launch_.plans_early) prefetch_first_tiles<T::kKeys, Tile>(map, shared_.jobs[0]);
    }
    gpu::await_previous_kernel();
    for (JobPosition<T> slot;; slot.advance()) {
      Job& job = shared_.jobs[slot.stage];
      job.planned.wait(slot.parity);
      left_ = job.key_tiles;
      if (left_ < 0) return;
      if (kOperand == kK && left_ <= kLeadTiles) job.ending.arrive_as_warp();
      KeyTiles walk(job.work, T::kKeys);
      while (left_ > 0) {
        int first_key;
        KeyTile tile;
        if (const uint32_t plain = launch_.edits_logits ? 0 : walk.take_plain(first_key)) {
          load_plain(job, uniform(first_key), plain);
        } else if (walk.next(tile)) {
          load_with_rules(job.work, tile);
          advance(job);
        }
      }
      job.done.arrive();
    }
  }

 private:
  using Tile =
      std::conditional_t<kOperand == kK, typename T::KeyTileData, typename T::ValueTileData>;

  __device__ __forceinline__ auto& barriers() const {
    if constexpr (kOperand == kK) {
      return shared_.k_ring;
    } else {
      return shared_.v_ring;
    }
  }
  __device__ __forceinline__ Tile& buffer() const {
    if constexpr (kOperand == kK) {
      return shared_.k[ring_.stage];
    } else {
      return shared_.v[ring_.stage];
    }
  }
  // Where a stage's loads end.
  __device__ __forceinline__ Barrier& loaded() const {
    return (T::kWidens ? barriers().narrow : barriers().full)[ring_.stage];
  }
  __device__ __forceinline__ void await_buffer() const {
    await_stage<T>(barriers().empty[ring_.stage], ring_.parity ^ 1);
  }
  __device__ __forceinline__ void advance(Job& job) {
    __syncwarp();
    ring_.advance();
    if (--left_ == kLeadTiles && kOperand == kK) job.ending.arrive_as_warp();
  }

  // Most tiles come this way. It is short, because a loader takes its issue slots from consumers.
  __device__ __forceinline__ void load_plain(Job& job, int first_key, uint32_t tiles) {
    const Work& work = job.work;
    const auto for_each_tile = [&](auto load) {
#pragma unroll 1
      for (; tiles != 0; tiles &= tiles - 1) {
        load(first_key + (__ffs(tiles) - 1) * T::kKeys, loaded());
        advance(job);
      }
    };
    const auto announce = [&](Barrier& arrived) {
      if constexpr (kOperand == kK) shared_.rules[ring_.stage].steps = 0;
      arrived.arrive_expecting(loaded_bytes<T, Tile>());
    };
    if constexpr (T::kQuantised) {
      for_each_tile([&](int key, Barrier& arrived) {
        const uint8_t* block = params_.block_at(work, key);
        await_buffer();
        if (!ptx::elect_one()) return;
        announce(arrived);
        load_blocks(block);
      });
    } else {
      const CUtensorMap& map = maps_.keys[uniform(work.placed)][kOperand];
      const int kv_head = uniform(work.kv_head);
      const int batch = uniform(work.batch);
      if (!T::kWidens && !params_.paged()) {
        return for_each_tile([&](int key, Barrier& arrived) {
          await_buffer();
          if (!ptx::elect_one()) return;
          announce(arrived);
          load_panels(buffer(), 0, map, arrived, {key, kv_head, batch}, launch_.streams_keys);
        });
      }
      for_each_tile([&](int key, Barrier& arrived) {
        const int row = lane_index() * launch_.box_keys;
        const auto [page, token] = params_.paged_slot(work, key + lesser(row, T::kKeys - 1));
        await_buffer();
        if (lane_index() == 0) announce(arrived);
        if (T::kWidens && lane_index() != 0) arrived.arrive();
        __syncwarp();
        if (row >= T::kKeys) return;
        load_panels<T::kWidens>(buffer(), row, map, arrived, {token, kv_head, page},
                                launch_.streams_keys);
      });
    }
  }

  __device__ __forceinline__ void load_blocks(const uint8_t* first) {
#pragma unroll
    for (int box = 0; box < T::kKeys / kBlockKeys; ++box) {
      buffer().load(box, first + box * BlockLayout{T::kHeadDim, true}.bytes(), loaded());
    }
  }

  // Quantised blocks hold zeros where k and v may hold NaN.
  __device__ __forceinline__ void load_with_rules(const Work& work,
                                                  KeyTile& tile) requires T::kQuantised {
    if (kOperand == kK) narrow_to_mask<T::kKeys>(params_, work, tile);
    await_buffer();
    if (lane_index() != 0) return;
    if (kOperand == kK) shared_.rules[ring_.stage] = rules_of<T::kKeys>(params_, work, tile);
    loaded().arrive_expecting(loaded_bytes<T, Tile>());
    load_blocks(params_.block_at(work, tile.begin));
  }

  __device__ __forceinline__ void load_with_rules(const Work& work,
                                                  KeyTile& tile) requires(!T::kQuantised) {
    const bool cleans = kOperand == kV && (tile.mixed || tile.begin < work.sound_keys.begin ||
                                           tile.begin + T::kKeys > work.sound_keys.end);
    narrow_to_mask<T::kKeys>(params_, work, tile);
    const int row = lane_index() * launch_.box_keys;
    const auto [outer, token] = box_slot(params_, work, tile, {row, row + launch_.box_keys});

    await_buffer();
    Barrier& arrived = cleans ? shared_.landed : loaded();
    if (lane_index() == 0) {
      if constexpr (kOperand == kK)
        shared_.rules[ring_.stage] = rules_of<T::kKeys>(params_, work, tile);
      arrived.arrive_expecting(loaded_bytes<T, Tile>());
    } else if (T::kWidens && !cleans) {
      arrived.arrive();
    }
    __syncwarp();
    if (row < T::kKeys) {
      load_panels<T::kWidens>(buffer(), row, maps_.keys[work.placed][kOperand], arrived,
                              {token, work.kv_head, outer}, launch_.streams_keys);
    }
    __syncwarp();
    if (!cleans) return;
    arrived.wait(landed_parity_);
    landed_parity_ ^= 1;
    clear_hidden_rows<T::kKeys>(buffer(), params_, work, tile);
    T::kWidens ? loaded().arrive() : loaded().arrive_as_warp();
  }

  const EngineParams& params_;
  const TensorMaps& maps_;
  const HopperParams& launch_;
  Storage<T>& shared_;
  ptx::RingPosition<kOperand == kK ? T::kKeyStages : T::kValueStages> ring_;
  uint32_t landed_parity_ = 0;
  int left_ = 0;  // tiles of the job
};

}  // namespace skiptile::attention::hopper
