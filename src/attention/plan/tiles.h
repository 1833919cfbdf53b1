// The list of key tiles that one tile of queries walks. It is all that a kernel knows of a mask.
#pragma once

#include "core/portable.h"

namespace skiptile::attention {

inline constexpr int kUnbounded = 1 << 30;

struct TileSize {
  int queries;
  int keys;
};

struct Interval {
  int begin = 0;
  int end = 0;

  SKIPTILE_HD int size() const { return end - begin; }
  SKIPTILE_HD bool holds(int value) const { return value >= begin && value < end; }
};

// Query i sees key j if j is among `keys` and j - i is among `offsets`.
struct alignas(16) Window {
  Interval keys;
  Interval offsets{-kUnbounded, kUnbounded};

  SKIPTILE_HD Interval seen_by(int query) const {
    return {greater(keys.begin, query + offsets.begin), lesser(keys.end, query + offsets.end)};
  }
  // Whether every query of a tile sees every key, given a window that counts from its corner.
  SKIPTILE_HD bool covers(TileSize size) const {
    return seen_by(size.queries - 1).begin <= 0 && seen_by(0).end >= size.keys;
  }
};

struct KeyTile {
  int begin;      // of its keys; may be negative
  Window window;  // counted from the tile's first query and first key
};

// A window, cut into tiles.
struct KeyRun {
  Window window;
  int first_key;
  int tiles;
};

// A kernel may load a whole tile and mask it afterwards. A masked NaN would still spoil the product
// with V, so the tile that is not full must hang over real keys or the tensor's edge, not padding.
enum class Overhang { kBefore, kAfter };

// One tile of queries and the keys that it sees.
struct Work {
  static constexpr int kMaxRuns = 3;

  int batch;
  int head;
  int kv_head;
  bool placed;  // queries and keys count in the placed order, not in the original one
  Interval queries;
  int run_count;
  KeyRun runs[kMaxRuns];
  // If not null, tile t is walked only where this row of a block mask has a mark.
  const uint8_t* marks;
  int64_t mark_stride;

  SKIPTILE_HD void add_run(Window window, Overhang overhang, int tile_keys) {
    window.keys = {window.seen_by(queries.begin).begin, window.seen_by(queries.end - 1).end};
    if (window.keys.size() <= 0) return;
    const int tiles = ceil_div(window.keys.size(), tile_keys);
    const bool before = overhang == Overhang::kBefore;
    runs[run_count++] = {window, before ? window.keys.end - tiles * tile_keys : window.keys.begin,
                         tiles};
  }
};

// Walks a Work's key tiles. On the GPU a whole warp does so together, and looks at 32 at a time.
class KeyTiles {
 public:
  SKIPTILE_HD KeyTiles(const Work& work, int tile_keys) : work_(work), tile_keys_(tile_keys) {}

  SKIPTILE_HD bool next(KeyTile& tile) {
    if (!refill()) return false;
    const KeyRun& run = work_.runs[run_];
    tile.begin = run.first_key + (base_ + count_bits((pending_ - 1) & ~pending_)) * tile_keys_;
    pending_ &= pending_ - 1;
    const auto& [keys, offsets] = run.window;
    const int shift = work_.queries.begin - tile.begin;
    tile.window = {{greater(keys.begin - tile.begin, 0), lesser(keys.end - tile.begin, tile_keys_)},
                   {offsets.begin + shift, offsets.end + shift}};
    return true;
  }

  // Uses the walk up.
  SKIPTILE_HD int count() {
    int tiles = 0;
    for (; refill(); pending_ = 0) tiles += count_bits(pending_);
    return tiles;
  }

 private:
  SKIPTILE_HD static int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __popc(bits);
#else
    return __builtin_popcount(bits);
#endif
  }

  SKIPTILE_HD bool is_wanted(int tile) const {
    return tile < work_.runs[run_].tiles &&
           (work_.marks == nullptr || work_.marks[tile * work_.mark_stride] != 0);
  }

  SKIPTILE_HD bool refill() {
    while (pending_ == 0) {
      base_ += 32;
      if (run_ < work_.run_count && base_ >= work_.runs[run_].tiles) {
        ++run_;
        base_ = 0;
      }
      if (run_ >= work_.run_count) return false;
#ifdef __CUDA_ARCH__
      pending_ = __ballot_sync(~0U, is_wanted(base_ + threadIdx.x % 32));
#else
      for (int bit = 0; bit < 32; ++bit) pending_ |= uint32_t{is_wanted(base_ + bit)} << bit;
#endif
    }
    return true;
  }

  const Work& work_;
  int tile_keys_;
  int run_ = 0;
  int base_ = -32;
  uint32_t pending_ = 0;  // bit i stands for tile base_ + i of the run
};

}  // namespace skiptile::attention
