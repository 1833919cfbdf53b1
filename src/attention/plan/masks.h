// Mask policies. Each numbers the query tiles in the order in which they should start, and plans
// the key tiles of one.
#pragma once

#include "attention/inputs.h"
#include "attention/plan/tiles.h"
#include "core/elements.h"

namespace skiptile::attention {

// For each batch entry, how many of `limit` keys are real.
struct Lengths {
  IndexView values;
  int limit = 0;
  FaultSite out_of_range;

  // -1, after reporting it, for a length that is out of range.
  SKIPTILE_HD int operator()(int batch) const {
    const int64_t length = values.present() ? values(batch) : limit;
    if (length >= 0 && length <= limit) return static_cast<int>(length);
    out_of_range.report(batch, length, limit);
    return -1;
  }
};

// Checks the argument, and on the CPU its values too. `format` describes a bad one.
Lengths check_lengths(const Checker& check, Argument lengths, int batch, int64_t limit,
                      const char* format);

// `unit` counts (sequence, pack of heads).
SKIPTILE_HD void start_work(const Shape& shape, const TileSize& size, int unit, Work& work) {
  const int packs = size.heads.quotient(shape.heads);
  work.sequence = work.batch = unit / packs;
  work.head = unit % packs * size.heads.value();
  work.kv_head = shape.kv_head(work.head);
  work.placed = false;
  work.run_count = 0;
  work.marks.bytes = nullptr;
}

SKIPTILE_HD Interval tile_of(Interval queries, int tile, const TileSize& size) {
  const int begin = queries.begin + tile * size.queries;
  return {begin, lesser(begin + size.queries, queries.end)};
}

// Tokens of q and of k that belong together.
struct Segment {
  Interval queries;
  Interval keys;
};

// A language model's query leans on a few keys, whose rounding no average hides: its own last ones
// and its sequence's first. So a causal call in 8 bits takes those in 16, as a call of its own.
enum class KeyPart { kAll, kNear, kFar };
inline constexpr int kLeadKeys = 64;
inline constexpr int kNearKeys = 64;

// Within each sequence, the real keys in reach of a query's position; and of them the marked.
struct SequenceMask {
  int count = 0;
  int longest_queries = 0;  // bounds
  int longest_keys = 0;
  bool packed = false;  // all sequences lie in one batch entry
  bool ragged = false;  // `first_tiles` numbers the tiles, so short sequences leave no empty work
  Interval reach{-kUnbounded, kUnbounded};  // of a key minus its query's position
  Lengths key_lengths;                      // used if there are no segments
  Segment* segments = nullptr;
  int* first_tiles = nullptr;  // [count + 1]
  IndexView marks;             // [sequences, heads, blocks of queries, runs of keys]
  int mark_shift = 0;
  int block_size = 0;  // not 0 if the marks are a block mask
  // Causal tiles differ in length, so the longest of this many kv heads start first. More heads
  // would balance the tail better, but push each other's keys out of the L2 cache.
  int kv_heads_together = 1;
  KeyPart part = KeyPart::kAll;

  SKIPTILE_HD Segment segment_of(const Shape& shape, int sequence) const {
    return segments != nullptr ? segments[sequence]
                               : Segment{{0, shape.queries}, {0, key_lengths(sequence)}};
  }

  SKIPTILE_HD Window window_of(const Segment& segment) const {
    const int64_t shift = segment.keys.end - segment.queries.end;
    const auto moved = [shift](int side) {
      if (side == kUnbounded || side == -kUnbounded) return side;
      return static_cast<int>(clamped<int64_t>(side + shift, -kUnbounded, kUnbounded));
    };
    return {segment.keys, {moved(reach.begin), moved(reach.end)}};
  }

  // What this part has of a sequence's window, but for the near part's first keys.
  SKIPTILE_HD Window part_of(Window window) const {
    if (part == KeyPart::kAll) return window;
    window.keys.begin += kLeadKeys;
    const int nearest = window.offsets.end - kNearKeys;
    if (part == KeyPart::kNear) {
      window.offsets.begin = greater(window.offsets.begin, nearest);
    } else {
      window.offsets.end = nearest;
    }
    return window;
  }

  // A bound, for ragged batches.
  int work_count(const Shape& shape, const TileSize& size) const {
    int64_t tiles = int64_t{count} * ceil_div(longest_queries, size.queries);
    if (ragged) tiles = lesser<int64_t>(tiles, shape.queries / size.queries + count);
    return static_cast<int>(tiles * size.heads.quotient(shape.heads));
  }

  SKIPTILE_HD void plan(const Shape& shape, const TileSize& size, int index, Work& work) const {
    const int tile = locate(shape, size, index, work);
    if (tile < 0) {
      work.queries = {};
      return;
    }
    const Segment segment = segment_of(shape, work.sequence);
    if (packed) work.batch = 0;
    work.queries = tile_of(segment.queries, tile, size);
    if (work.queries.size() <= 0) return;

    const Window window = window_of(segment);
    const bool ends_tensor = segments == nullptr && segment.keys.end == shape.keys;
    work.sound_keys = {window.seen_by(segment.queries.begin).begin,
                       ends_tensor ? kUnbounded : segment.keys.end};
    const int origin = segment.keys.begin;
    if (part == KeyPart::kNear) {
      work.add_run({{origin, lesser(origin + kLeadKeys, segment.keys.end)}, window.offsets},
                   Overhang::kAfter, size, origin);
    }
    work.add_run(part_of(window), Overhang::kAfter, size, origin);
    if (!marks.present()) return;
    const char* row = marks.address(work.sequence, work.head, work.queries.begin >> mark_shift);
    work.marks = {reinterpret_cast<const uint8_t*>(row), marks.strides[3], mark_shift};
  }

 private:
  // Starts the work and returns its tile of queries, or -1 past the end of a ragged batch.
  SKIPTILE_HD int locate(const Shape& shape, const TileSize& size, int index, Work& work) const {
    const int packs = size.heads.quotient(shape.heads);
    Interval units{0, count * packs};
    int tiles = ceil_div(longest_queries, size.queries);
    if (ragged) {
      const int slot = index / packs;
      if (slot >= first_tiles[count]) return -1;
      int sequence = 0;
      for (int end = count; end - sequence > 1;) {
        const int middle = (sequence + end) / 2;
        if (first_tiles[middle] <= slot) {
          sequence = middle;
        } else {
          end = middle;
        }
      }
      units = {sequence * packs, (sequence + 1) * packs};
      tiles = first_tiles[sequence + 1] - first_tiles[sequence];
      index -= first_tiles[sequence] * packs;
    }
    // Counted from the end, so that the last units to run are a full set, and end with short tiles.
    const int back = units.size() * tiles - 1 - index;
    const int together =
        lesser(kv_heads_together * size.heads.quotient(shape.group()), units.size());
    const int first = back / (together * tiles) * together;
    const int members = lesser(together, units.size() - first);
    const int rest = back - first * tiles;
    start_work(shape, size, units.begin + first + rest % members, work);
    return rest / members;
  }
};

// Local tokens see a band and a sink of the local keys. Global tokens, before or after them, see
// and are seen by all, but for the padding at their end.
struct BandMask {
  Interval local;
  Interval global;
  Lengths global_lengths;
  int half_width = 0;
  int sink = 0;
  IndexView placed;  // [batch, heads]: not zero where the band lies along the placed order

  // Both count from the first local token.
  SKIPTILE_HD bool sees(int query, int key) const {
    return key < sink || (key - query < half_width && query - key < half_width);
  }

  int work_count(const Shape& shape, const TileSize& size) const {
    return shape.all_heads() *
           (ceil_div(global.size(), size.queries) + ceil_div(local.size(), size.queries));
  }

  SKIPTILE_HD void plan(const Shape& shape, const TileSize& size, int index, Work& work) const {
    // Global queries have the longest lists, so those of all heads start first.
    const int global_works = shape.all_heads() * ceil_div(global.size(), size.queries);
    const bool is_global = index < global_works;
    const Interval queries = is_global ? global : local;
    const int tiles = ceil_div(queries.size(), size.queries);
    if (!is_global) index -= global_works;
    start_work(shape, size, index / tiles, work);
    work.queries = tile_of(queries, index % tiles, size);
    work.sound_keys = {-kUnbounded, kUnbounded};  // each run hangs away from the padding
    work.placed = placed(work.batch, work.head) != 0;

    const int length = global_lengths(work.batch);
    if (length < 0) return;
    work.add_run({{global.begin, global.begin + length}}, Overhang::kBefore, size);
    const Overhang away = global.begin < local.begin ? Overhang::kAfter : Overhang::kBefore;
    const int band_begin = is_global ? local.end : local.begin + sink;
    work.add_run({{local.begin, band_begin}}, away, size);
    work.add_run({{band_begin, local.end}, {1 - half_width, half_width}}, away, size);
  }
};

// Kernels see only tile lists, so one of them serves every policy.
struct Mask {
  enum class Kind { kSequences, kBand };

  Kind kind = Kind::kSequences;
  SequenceMask sequences;
  BandMask band;

  // Otherwise its plans follow from shapes alone.
  bool reads_memory() const {
    return kind == Kind::kBand || sequences.segments != nullptr ||
           sequences.key_lengths.values.present() || sequences.marks.present();
  }
  int work_count(const Shape& shape, const TileSize& size) const {
    return kind == Kind::kBand ? band.work_count(shape, size) : sequences.work_count(shape, size);
  }
  SKIPTILE_HD void plan(const Shape& shape, const TileSize& size, int index, Work& work) const {
    if (kind == Kind::kBand) {
      band.plan(shape, size, index, work);
    } else {
      sequences.plan(shape, size, index, work);
    }
  }
};

}  // namespace skiptile::attention
