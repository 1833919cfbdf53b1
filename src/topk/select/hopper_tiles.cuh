// What Hopper's selection kernels share: an item's queries in shared memory, and the second pass.
#pragma once

#include "attention/forward/key_map.cuh"
#include "cuda/tile_products.cuh"
#include "topk/select/key_ring.cuh"
#include "topk/select/score_passes.cuh"

namespace skiptile::topk {

inline constexpr int kPairs = SelectPlan::kColumns;  // of an item
inline constexpr int kColumnKeys = SelectPlan::kTileKeys;
inline constexpr int kColumnThreads = 2 * ptx::kWarpgroupThreads;

template <int kColumns>
using ItemQueries = gpu::SwizzledTile<kPairs, kColumns>;

template <int kThreads, int kColumns, class PairOf>
__device__ __forceinline__ void start_queries(ItemQueries<kColumns>& tile,
                                              const SelectParams& params, const Place& place,
                                              PairOf pair_of) {
  engine::load_rows<kThreads, 2>(tile, params.q, kColumns, params.negate_q, threadIdx.x,
                                 [&](int row) { return place.query_row(params, pair_of(row)); });
  ptx::commit_copies();
}

// The first pass is attention without V. No weight is rounded, so any range will do.
using RowSoftmax = engine::OnlineSoftmax<DType::kBFloat16>;

// Calls take(half, log-sum-exp) in one of the lanes that hold each row.
template <class Take>
__device__ __forceinline__ void end_rows(RowSoftmax& softmax, float log2_scale, Take take) {
  float no_output[4] = {};
  LogSum rows[2];
  softmax.finish(no_output, log2_scale, rows);
  if (engine::first_column() != 0) return;
  take(0, rows[0].log2());
  take(1, rows[1].log2());
}

// With a head_dim of 128, two of these fill a multiprocessor's shared memory exactly.
template <int kColumns>
struct ColumnStorage {
  static constexpr int kStages = 3;
  static constexpr int kResident = kColumns <= 128 ? 2 : 1;
  using Ring = KeyRing<kColumnKeys, kColumns, kColumnThreads / gpu::kWarpSize, kStages, 1>;
  ItemQueries<kColumns> queries;        // in the order of pair_in_column()
  typename Ring::Tile stages[kStages];  // the log-sum-exps pass through the spare one
  typename Ring::Barriers barriers;
  Place place;  // for a kernel that has no registers to spare for it
};

// A warpgroup multiplies 64 keys by 128 pairs, and adds up each token's heads. The block has begun
// to copy its queries, and has written any log-sum-exps.
template <DType kType, class Terms, int kColumns>
__device__ __forceinline__ void store_scores(const SelectParams& params, const Place& place,
                                             ColumnStorage<kColumns>& shared,
                                             typename ColumnStorage<kColumns>::Ring& ring,
                                             int begin) {
  using Tile = typename ColumnStorage<kColumns>::Ring::Tile;
  const auto* log2_sums = reinterpret_cast<const float*>(&ring.spare_stage());
  __syncthreads();
  const int group = uniform(threadIdx.x / ptx::kWarpgroupThreads);
  const int first_pair = group * (kPairs / 2) + lane_index() % 4 * kSlots;
  const Terms terms[] = {{log2_sums, first_pair}, {log2_sums, first_pair + 64}};
  ptx::wait_for_copies<0>();
  ptx::fence_for_async_reads();
  __syncthreads();

  const ptx::MatrixDescriptor queries(ptx::shared_address(&shared.queries) +
                                      group * (kPairs / 2) * Tile::kRowBytes);
  const int first_key = begin + threadIdx.x / gpu::kWarpSize % 4 * 16;
  // A loop for each size of group, because one for all would spill what each keeps in registers.
  with_token_slots(params.plan, [&](auto heads) {
    float logits[4 * kSlots];
    ring.walk(
        [&](ptx::MatrixDescriptor tile, int) {
          gpu::multiply_tiles<kType, Tile, ItemQueries<kColumns>>(logits, tile, queries);
        },
        [&](int tile) {
          ptx::pin(logits);
          const int key = first_key + tile * kColumnKeys;
          terms[0].template store<heads.value>(params, place, key, logits);
          terms[1].template store<heads.value>(params, place, key, logits + 2 * kSlots);
        });
  });
}

// Returns false if TMA cannot load the pass's keys in tiles of that many.
inline bool map_pass_keys(const Context& context, const SelectParams& params, Pass pass,
                          int tile_keys, CUtensorMap& map) {
  if (!gpu::use_hopper(context.device) || params.paged || params.compressed_rows > kMaxInt32) {
    return false;
  }
  const bool is_coarse = params.is_coarse(pass);
  engine::Shape shape = params.shape;
  shape.keys = static_cast<int>(is_coarse ? params.plan.coarse_rows : params.compressed_rows);
  return engine::make_key_map(is_coarse ? params.coarse_keys : params.compressed, shape, tile_keys,
                              map);
}

}  // namespace skiptile::topk
