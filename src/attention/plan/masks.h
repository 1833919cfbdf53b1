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

SKIPTILE_HD void start_work(const Shape& shape, int flat_head, Interval all_queries, int tile,
                            TileSize size, Work& work) {
  work.batch = flat_head / shape.heads;
  work.head = flat_head % shape.heads;
  work.kv_head = shape.kv_head(work.head);
  work.placed = false;
  const int begin = all_queries.begin + tile * size.queries;
  work.queries = {begin, lesser(begin + size.queries, all_queries.end)};
  work.run_count = 0;
  work.marks = nullptr;
}

// Every real key, or those up to the diagonal; and of them, if there is a block mask, the marked.
struct DenseMask {
  Lengths key_lengths;
  bool causal = false;
  // Causal tiles differ in length, so the longest of this many heads start first. More heads would
  // balance the tail better, but push each other's keys out of the L2 cache.
  int heads_together = 1;
  IndexView blocks;  // [batch, heads, query tiles, key tiles]
  int block_size = 0;

  SKIPTILE_HD int work_count(const Shape& shape, TileSize size) const {
    return shape.all_heads() * ceil_div(shape.queries, size.queries);
  }

  SKIPTILE_HD void plan(const Shape& shape, TileSize size, int index, Work& work) const {
    const int tiles = ceil_div(shape.queries, size.queries);
    const int first_head = index / (heads_together * tiles) * heads_together;
    const int heads = lesser(heads_together, shape.all_heads() - first_head);
    const int rest = index - first_head * tiles;
    const int tile = causal ? tiles - 1 - rest / heads : rest / heads;
    start_work(shape, first_head + rest % heads, {0, shape.queries}, tile, size, work);

    const int length = key_lengths(work.batch);
    const Window window{{0, length},
                        {-kUnbounded, causal ? length - shape.queries + 1 : kUnbounded}};
    work.add_run(window, blocks.present() ? Overhang::kAfter : Overhang::kBefore, size.keys);
    if (blocks.present()) {
      work.marks = reinterpret_cast<const uint8_t*>(blocks.address(work.batch, work.head, tile));
      work.mark_stride = blocks.strides[3];
    }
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

  SKIPTILE_HD int work_count(const Shape& shape, TileSize size) const {
    return shape.all_heads() *
           (ceil_div(global.size(), size.queries) + ceil_div(local.size(), size.queries));
  }

  SKIPTILE_HD void plan(const Shape& shape, TileSize size, int index, Work& work) const {
    // Global queries have the longest lists, so those of all heads start first.
    const int global_works = shape.all_heads() * ceil_div(global.size(), size.queries);
    const bool is_global = index < global_works;
    const Interval queries = is_global ? global : local;
    const int tiles = ceil_div(queries.size(), size.queries);
    if (!is_global) index -= global_works;
    start_work(shape, index / tiles, queries, index % tiles, size, work);
    work.placed = placed(work.batch, work.head) != 0;

    const int length = global_lengths(work.batch);
    if (length < 0) return;
    work.add_run({{global.begin, global.begin + length}}, Overhang::kBefore, size.keys);
    const Overhang away = global.begin < local.begin ? Overhang::kAfter : Overhang::kBefore;
    const int band_begin = is_global ? local.end : local.begin + sink;
    work.add_run({{local.begin, band_begin}}, away, size.keys);
    work.add_run({{band_begin, local.end}, {1 - half_width, half_width}}, away, size.keys);
  }
};

// Tokens of q and of k that belong together, in a batch that is packed into one entry.
struct Segment {
  Interval queries;
  Interval keys;
};

// Causal attention within each segment.
struct SegmentMask {
  const Segment* segments = nullptr;  // on the device
  int count = 0;
  int longest = 0;  // a bound on their numbers of queries

  SKIPTILE_HD int work_count(const Shape& shape, TileSize size) const {
    return count * shape.heads * ceil_div(longest, size.queries);
  }

  SKIPTILE_HD void plan(const Shape& shape, TileSize size, int index, Work& work) const {
    const int tiles = ceil_div(longest, size.queries);
    const auto [queries, keys] = segments[index / shape.heads / tiles];
    const int tile = tiles - 1 - index / shape.heads % tiles;
    start_work(shape, index % shape.heads, queries, tile, size, work);
    if (work.queries.size() <= 0) return;
    work.add_run({keys, {-kUnbounded, keys.end - queries.end + 1}}, Overhang::kBefore, size.keys);
  }
};

// Kernels see only tile lists, so one of them serves every policy.
struct Mask {
  enum class Kind { kDense, kBand, kSegments };

  Kind kind = Kind::kDense;
  DenseMask dense;
  BandMask band;
  SegmentMask segments;

  // The size that tiles must have, or 0 if the kernel may choose.
  int fixed_tile() const { return kind == Kind::kDense ? dense.block_size : 0; }

  SKIPTILE_HD int work_count(const Shape& shape, TileSize size) const {
    return kind == Kind::kDense  ? dense.work_count(shape, size)
           : kind == Kind::kBand ? band.work_count(shape, size)
                                 : segments.work_count(shape, size);
  }
  SKIPTILE_HD void plan(const Shape& shape, TileSize size, int index, Work& work) const {
    if (kind == Kind::kDense) {
      dense.plan(shape, size, index, work);
    } else if (kind == Kind::kBand) {
      band.plan(shape, size, index, work);
    } else {
      segments.plan(shape, size, index, work);
    }
  }
};

}  // namespace skiptile::attention
