// The list of key tiles that one tile of queries walks. It is all that a kernel knows of a mask.
#pragma once

#include "core/portable.h"

namespace skiptile::attention {

inline constexpr int kUnbounded = 1 << 30;
inline constexpr int kBlockKeys = 64;  // that are listed, or quantised, together

// A tile's rows are `queries` tokens by `heads` heads of one group, heads running fastest.
struct TileSize {
  int queries = 0;
  int keys = 0;
  Divisor heads;
  int key_alignment = 1;  // a power of two; where marks, pages or blocks want tiles to begin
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
  SKIPTILE_HD bool covers(int queries, int key_count) const {
    return seen_by(queries - 1).begin <= 0 && seen_by(0).end >= key_count;
  }
};

struct KeyTile {
  int begin;      // of its keys; may be negative
  Window window;  // counted from the tile's first query and first key
  bool mixed;     // its marks show only some of its keys, or change their logits
};

// A window, cut into tiles.
struct KeyRun {
  Window window;
  int first_key;
  int tiles;
};

// On which side the tile that is not full hangs over its run.
enum class Overhang { kBefore, kAfter };

// A byte for each run of 2^shift keys. A tile that touches only kHidden runs is not walked.
struct KeyMarks {
  enum Mark : uint8_t { kHidden, kShown, kMixed };
  static constexpr int kMostInTile = 8;

  const uint8_t* bytes;  // null shows every key
  int64_t stride;
  int shift;
};

// One tile of rows and the keys that it sees.
struct Work {
  static constexpr int kMaxRuns = 3;

  int sequence;  // in masks, lengths and page tables
  int batch;     // in q and out, and in k and v unless they are paged
  int head;      // the first
  int kv_head;
  bool placed;  // queries and keys count in the placed order, not in the original one
  int partial;  // where a split leaves its result; -1 for work that is whole
  Interval queries;
  // A kernel may load a whole tile and mask it afterwards, but a NaN times a weight of zero is NaN.
  // Outside these keys it must read v as zeros.
  Interval sound_keys;
  int run_count;
  KeyRun runs[kMaxRuns];
  KeyMarks marks;

  // Tiles that must be aligned count from `origin`, and may hang over on both sides.
  SKIPTILE_HD void add_run(Window window, Overhang overhang, const TileSize& size, int origin = 0) {
    window.keys = {window.seen_by(queries.begin).begin, window.seen_by(queries.end - 1).end};
    if (window.keys.size() <= 0) return;
    const int begin = window.keys.begin - ((window.keys.begin - origin) & (size.key_alignment - 1));
    const int tiles = ceil_div(window.keys.end - begin, size.keys);
    const bool before = overhang == Overhang::kBefore && size.key_alignment == 1;
    runs[run_count++] = {window, before ? window.keys.end - tiles * size.keys : begin, tiles};
  }

  // Keeps one of `splits` even shares of the only run.
  SKIPTILE_HD void keep_split(int split, int splits, int tile_keys) {
    if (run_count == 0) return;
    KeyRun& run = runs[0];
    const int share = ceil_div(run.tiles, splits);
    const int skipped = lesser(share * split, run.tiles);
    run.first_key += skipped * tile_keys;
    run.tiles = lesser(share, run.tiles - skipped);
  }
};

// Walks a Work's key tiles. On the GPU a whole warp does so together, and looks at 32 at a time.
class KeyTiles {
 public:
  SKIPTILE_HD KeyTiles(const Work& work, int tile_keys) : work_(work), tile_keys_(tile_keys) {}

  SKIPTILE_HD bool next(KeyTile& tile) {
    if (!refill()) return false;
    const KeyRun& run = work_.runs[run_];
    const int bit = count_bits((pending_ - 1) & ~pending_);
    tile.begin = run.first_key + (base_ + bit) * tile_keys_;
    tile.mixed = (mixed_ >> bit & 1) != 0;
    pending_ &= pending_ - 1;
    const auto& [keys, offsets] = run.window;
    const int shift = work_.queries.begin - tile.begin;
    tile.window = {{greater(keys.begin - tile.begin, 0), lesser(keys.end - tile.begin, tile_keys_)},
                   {offsets.begin + shift, offsets.end + shift}};
    return true;
  }

  // Takes the next tiles that every query sees whole, up to one that needs next(). Bit i stands for
  // the tile that begins at first_key + i * tile_keys.
  SKIPTILE_HD uint32_t take_plain(int& first_key) {
    if (!refill()) return 0;
    const KeyRun& run = work_.runs[run_];
    first_key = run.first_key + base_ * tile_keys_;
    const int begin = run.window.seen_by(work_.queries.end - 1).begin;
    const int end = run.window.seen_by(work_.queries.begin).end;
    const uint32_t whole = ballot([&](int bit) {
      const int key = first_key + bit * tile_keys_;
      return key >= begin && key + tile_keys_ <= end;
    });
    const uint32_t others = pending_ & (mixed_ | ~whole);
    const uint32_t taken = pending_ & (others - 1) & ~others;
    pending_ ^= taken;
    return taken;
  }

  // Uses the walk up.
  SKIPTILE_HD int count() {
    int tiles = 0;
    for (; refill(); pending_ = 0) tiles += count_bits(pending_);
    return tiles;
  }

 private:
  template <class Test>
  SKIPTILE_HD static uint32_t ballot(Test test) {
#ifdef __CUDA_ARCH__
    return __ballot_sync(~0U, test(static_cast<int>(threadIdx.x % 32)));
#else
    uint32_t bits = 0;
    for (int bit = 0; bit < 32; ++bit) bits |= uint32_t{test(bit)} << bit;
    return bits;
#endif
  }

  SKIPTILE_HD KeyMarks::Mark mark_of(int tile) const {
    const KeyRun& run = work_.runs[run_];
    const KeyMarks& marks = work_.marks;
    if (tile >= run.tiles) return KeyMarks::kHidden;
    if (marks.bytes == nullptr) return KeyMarks::kShown;
    const uint8_t* first =
        marks.bytes + ((run.first_key + tile * tile_keys_) >> marks.shift) * marks.stride;
    const int count = tile_keys_ >> marks.shift;
    if (count <= 1) return *first != 0 ? KeyMarks::kShown : KeyMarks::kHidden;
    int some = KeyMarks::kHidden;
    int all = KeyMarks::kShown;
    for (int at = 0; at < KeyMarks::kMostInTile; ++at) {  // several marks in a tile are dense
      if (at >= count) continue;
      some |= first[at];
      all &= first[at];
    }
    return some == KeyMarks::kHidden ? KeyMarks::kHidden
           : all == KeyMarks::kShown ? KeyMarks::kShown
                                     : KeyMarks::kMixed;
  }

  SKIPTILE_HD bool refill() {
    while (pending_ == 0) {
      base_ += 32;
      if (run_ < work_.run_count && base_ >= work_.runs[run_].tiles) {
        ++run_;
        base_ = 0;
      }
      if (run_ >= work_.run_count) return false;
      pending_ = ballot([&](int bit) { return mark_of(base_ + bit) != KeyMarks::kHidden; });
      mixed_ = ballot([&](int bit) { return mark_of(base_ + bit) == KeyMarks::kMixed; });
    }
    return true;
  }

  const Work& work_;
  int tile_keys_;
  int run_ = 0;
  int base_ = -32;
  uint32_t pending_ = 0;  // bit i stands for tile base_ + i of the run
  uint32_t mixed_ = 0;
};

}  // namespace skiptile::attention
