// The engine on lists of blocks that an earlier kernel has chosen. A tile of queries attends to its
// blocks, two to a key tile, and then to the summaries of the others.
#pragma once

#include "attention/forward/forward.h"

namespace skiptile::attention {

inline constexpr int kBlockKeys = 64;  // that are chosen together
inline constexpr int kRunKeys = 32;    // that share a summary
inline constexpr int kBlockRuns = kBlockKeys / kRunKeys;
inline constexpr int kWordBlocks = 32;  // in a word of a list

// For one batch entry. k and v hold whole blocks, with zeros after the real keys, and then every
// block's summaries; shape.keys counts all those rows. A short last block must be in every list.
struct ListParams : EngineParams {
  const int* key_count = nullptr;    // of the real ones
  const int* query_order = nullptr;  // [heads][queries]
  const uint32_t* lists = nullptr;   // [heads][tiles][list_words]: a bit for each block
  int list_words = 0;
  int list_queries = 0;  // that share a list; a multiple of every kernel's tile
  int first_summary = 0;

  SKIPTILE_HD int jobs() const {
    return shape.heads * ceil_div(shape.queries, schedule.tile.queries);
  }

  SKIPTILE_HD void plan(int job, Work& work) const {
    const int tiles = ceil_div(shape.queries, schedule.tile.queries);
    start_work(shape, schedule.tile, job / tiles, work);
    work.queries = tile_of({0, shape.queries}, job % tiles, schedule.tile);
    work.partial = -1;
  }

  SKIPTILE_HD const uint32_t* list_of(const Work& work) const {
    const int64_t first = int64_t{work.head} * ceil_div(shape.queries, list_queries);
    return lists + (first + work.queries.begin / list_queries) * list_words;
  }

  SKIPTILE_HD Row row_of(const Work& work, int row) const {
    if (row >= work.queries.size()) return {-1, work.head};
    return {query_order[int64_t{work.head} * shape.queries + work.queries.begin + row], work.head};
  }
};

struct alignas(16) ListRules {
  enum Step { kPlain, kShort, kSummaries };

  int steps;
  int keys;            // that a short tile shows
  uint32_t hidden[2];  // a bit for each block whose summaries are not wanted
};

template <int kKeys>
struct ListedTile {
  static constexpr int kBoxes = kKeys / kBlockKeys;
  static constexpr int kNoRow = -kBlockKeys;

  int rows[kBoxes];  // where each 64 of its keys begin in k and v
  ListRules rules;
};

template <int kKeys>
class ListWalk {
 public:
  using Tile = ListedTile<kKeys>;

  SKIPTILE_HD ListWalk(const uint32_t* list, int key_count, int first_summary)
      : list_(list), key_count_(key_count), first_summary_(first_summary) {}

  SKIPTILE_HD static int tile_count(int listed_blocks, int key_count) {
    return ceil_div(listed_blocks, Tile::kBoxes) +
           ceil_div(key_count / kBlockKeys * kBlockRuns, kKeys);
  }

  // Good for tile_count() calls.
  SKIPTILE_HD Tile next() {
    Tile tile{};
    SKIPTILE_UNROLL
    for (int& row : tile.rows) {
      row = next_block_row();
      if (row != Tile::kNoRow) tile.rules.keys += lesser(key_count_ - row, kBlockKeys);
    }
    if (tile.rules.keys < kKeys) tile.rules.steps = ListRules::kShort;
    if (tile.rules.keys > 0) return tile;

    tile.rules.steps = ListRules::kSummaries;
    SKIPTILE_UNROLL
    for (int box = 0; box < Tile::kBoxes; ++box, ++summary_word_) {
      const int blocks = key_count_ / kBlockKeys - summary_word_ * kWordBlocks;
      const uint32_t absent = blocks < kWordBlocks ? ~0U << greater(blocks, 0) : 0;
      tile.rules.hidden[box] = blocks > 0 ? absent | list_[summary_word_] : absent;
      tile.rows[box] = first_summary_ + summary_word_ * kBlockKeys;
    }
    return tile;
  }

 private:
  static_assert(kWordBlocks * kBlockRuns == kBlockKeys, "a word stands for a box of summaries");

  SKIPTILE_HD int next_block_row() {
    constexpr int kWordKeys = kWordBlocks * kBlockKeys;
    while (pending_ == 0) {
      if ((word_ + 1) * kWordKeys >= key_count_) return Tile::kNoRow;
      pending_ = list_[++word_];
    }
    const int bit = count_bits((pending_ - 1) & ~pending_);
    pending_ &= pending_ - 1;
    return word_ * kWordKeys + bit * kBlockKeys;
  }

  const uint32_t* list_;
  int key_count_;
  int first_summary_;
  int word_ = -1;
  uint32_t pending_ = 0;
  int summary_word_ = 0;
};

// `next_job` must hold zero.
void attend_to_lists(const Context& context, ListParams params);

void launch_lists_on_hopper(const Context& context, const ListParams& params);

}  // namespace skiptile::attention
