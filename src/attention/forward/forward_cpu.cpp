#include "attention/forward/forward.h"
#include "attention/forward/query_block.h"
#include "cpu/threads.h"

namespace skiptile::attention {
namespace {

// Several blocks of queries share the widening of each block of keys.
constexpr int kTileQueries = 192;
constexpr int kBlocks = kTileQueries / QueryBlock::kRows;

// `window` counts from the block's first query and first key.
void attend_window(QueryBlock& queries, const KeyBlock& keys, int head_dim, const Window& window) {
  if (window.covers({QueryBlock::kRows, keys.count})) {
    return queries.attend(keys, [](int, int) { return ~Ints{}; });
  }
  if (window.seen_by(0).begin >= keys.count || window.seen_by(QueryBlock::kRows - 1).end <= 0) {
    return;
  }
  Ints lanes;
  for (int lane = 0; lane < cpu::kLanes; ++lane) lanes[lane] = lane;
  const auto sees = [&](int key, int part) {
    const Ints offset = key - part * cpu::kLanes - lanes;
    return (offset >= window.offsets.begin) & (offset < window.offsets.end);
  };
  queries.attend(keys, sees, !keys.values_are_finite(head_dim));
}

void attend_tile(const EngineParams& params, const Work& work, int tile_keys) {
  QueryBlock queries[kBlocks];
  const int blocks = ceil_div(work.queries.size(), QueryBlock::kRows);
  for (int block = 0; block < blocks; ++block) {
    queries[block].start(params, work.batch, work.head, [&](int row) {
      return params.token_of(work, block * QueryBlock::kRows + row);
    });
  }

  KeyBlock keys;
  KeyTiles tiles(work, tile_keys);
  for (KeyTile tile{}; tiles.next(tile);) {
    const auto [real, offsets] = tile.window;
    for (int first = real.begin; first < real.end; first += kBlockKeys) {
      keys.load(params, params.keys(work), params.values(work), work.batch, work.kv_head,
                {tile.begin + first, tile.begin + lesser(first + kBlockKeys, real.end)});
      for (int block = 0; block < blocks; ++block) {
        const int shift = block * QueryBlock::kRows - first;
        attend_window(queries[block], keys, params.shape.head_dim,
                      {{0, keys.count}, {offsets.begin + shift, offsets.end + shift}});
      }
    }
  }

  for (int row = 0; row < work.queries.size(); ++row) {
    float channels[kMaxHeadDim];
    const float log2_sum =
        queries[row / QueryBlock::kRows].finish(row % QueryBlock::kRows, channels);
    const int token = params.token_of(work, row);
    cpu::write_floats(channels, params.shape.head_dim, params.out.data, params.dtype,
                      params.out.offset(work.batch, token, work.head), params.out.channel_stride);
    params.store_lse(work, token, log2_sum);
  }
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const EngineParams& params) {
  const int fixed = params.mask.fixed_tile();
  const TileSize size = fixed != 0 ? TileSize{fixed, fixed} : TileSize{kTileQueries, kBlockKeys};
  const int64_t cost = int64_t{size.queries} * (params.shape.keys + params.shape.head_dim) * 16;
  cpu::parallel_for_uneven(params.mask.work_count(params.shape, size), cost,
                           [&](int64_t begin, int64_t end) {
                             for (int64_t index = begin; index < end; ++index) {
                               Work work{};
                               params.mask.plan(params.shape, size, static_cast<int>(index), work);
                               attend_tile(params, work, size.keys);
                             }
                           });
}

}  // namespace skiptile::attention
