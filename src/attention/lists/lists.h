// The engine on lists of blocks that an earlier kernel has chosen. A tile of queries attends to its
// blocks, two to a key tile. Unless the call is causal, the summaries of the others follow.
#pragma once

#include "attention/forward/forward.h"

namespace skiptile::attention {

inline constexpr int kRunKeys = 32;  // that share a summary
inline constexpr int kBlockRuns = kBlockKeys / kRunKeys;
inline constexpr int kWordBlocks = 32;  // in a word of a list

// Which keys a query sees. Each answer has a bit for each key of a block.
struct Sight {
  int keys;
  int shift;              // from a query to its own key; kUnbounded unless the call is causal
  const uint64_t* shown;  // for each block; null shows all below `keys`

  SKIPTILE_HD static uint64_t lowest(int count) {
    return count >= kBlockKeys ? ~0ULL : (1ULL << greater(count, 0)) - 1;
  }
  SKIPTILE_HD bool is_causal() const { return shift != kUnbounded; }
  SKIPTILE_HD uint64_t in_block(int block) const {
    return shown != nullptr ? shown[block] : lowest(keys - block * kBlockKeys);
  }
  // How many keys from a block's first are not later than the query. It may be any number.
  SKIPTILE_HD int reach(int query, int block) const {
    return query + shift + 1 - block * kBlockKeys;
  }
  SKIPTILE_HD uint64_t seen_by(int query, int block) const {
    return in_block(block) & lowest(reach(query, block));
  }
  // The blocks that begin no later than a query.
  SKIPTILE_HD int blocks_for(int query) const {
    return ceil_div(clamped(reach(query, 0), 0, keys), kBlockKeys);
  }
};

// For one batch entry. With summaries, k and v hold whole blocks and then every block's summaries,
// shape.keys counts all those rows, and a short last block must be in every list.
struct ListParams : EngineParams {
  const Sight* sight = nullptr;
  const int* query_order = nullptr;  // [heads][queries]; null for the original one
  const uint32_t* lists = nullptr;   // [heads][tiles][list_words]: a bit for each block
  int list_words = 0;
  int list_queries = 0;  // that share a list; a multiple of every kernel's tile
  int first_summary = 0;

  SKIPTILE_HD int jobs() const {
    return shape.heads * ceil_div(shape.queries, schedule.tile.queries);
  }

  // The heads of a group run together, and the last tiles, whose lists tend to be longest, first.
  SKIPTILE_HD void plan(int job, Work& work) const {
    const int tiles = ceil_div(shape.queries, schedule.tile.queries);
    const int group = shape.group();
    start_work(shape, schedule.tile, job / group / tiles * group + job % group, work);
    work.queries = tile_of({0, shape.queries}, tiles - 1 - job / group % tiles, schedule.tile);
    work.partial = -1;
  }

  SKIPTILE_HD const uint32_t* list_of(const Work& work) const {
    const int64_t first = int64_t{work.head} * ceil_div(shape.queries, list_queries);
    return lists + (first + work.queries.begin / list_queries) * list_words;
  }

  SKIPTILE_HD Row row_of(const Work& work, int row) const {
    const int query = work.queries.begin + row;
    if (query >= work.queries.end) return {-1, work.head};
    if (query_order == nullptr) return {query, work.head};
    return {query_order[int64_t{work.head} * shape.queries + query], work.head};
  }
};

// A box is 64 rows of k or v.
struct ListRules {
  static constexpr int kWriters = 1;
  enum Step { kPlain, kHide, kSummaries };
  struct Box {
    uint64_t shown;  // keys; or the blocks whose summaries are wanted
    int reach;       // of the tile's first query
  };

  Box boxes[2];
  int steps;

  // Of the keys that each column stands for.
  SKIPTILE_HD static float log2_count(int steps) {
    return steps == kSummaries ? count_bits(kRunKeys - 1) : 0;
  }
};

template <int kKeys>
struct ListedTile {
  static constexpr int kBoxes = kKeys / kBlockKeys;
  static constexpr int kNoRow = -kBlockKeys;

  int rows[kBoxes];  // where its boxes begin
  bool summarises;
};

template <int kKeys>
class ListWalk {
 public:
  using Tile = ListedTile<kKeys>;

  SKIPTILE_HD ListWalk(const uint32_t* list, const Sight& sight) : list_(list), sight_(sight) {}

  SKIPTILE_HD static int tile_count(int listed_blocks, const Sight& sight) {
    const int summaries = sight.is_causal() ? 0 : sight.keys / kBlockKeys * kBlockRuns;
    return ceil_div(listed_blocks, Tile::kBoxes) + ceil_div(summaries, kKeys);
  }

  // Good for tile_count() calls.
  SKIPTILE_HD Tile next(int first_summary) {
    Tile tile;
    SKIPTILE_UNROLL
    for (int& row : tile.rows) row = next_block_row();
    tile.summarises = tile.rows[0] == Tile::kNoRow;
    SKIPTILE_UNROLL
    for (int& row : tile.rows) {
      if (tile.summarises) row = first_summary + kBlockKeys * summary_word_++;
    }
    return tile;
  }

  // The rows of a box that may not be read as zeros.
  SKIPTILE_HD uint64_t real_rows(const Tile& tile, int box) const {
    if (tile.summarises) return ~0ULL;
    return tile.rows[box] == Tile::kNoRow ? 0 : sight_.in_block(tile.rows[box] / kBlockKeys);
  }

  // For the tile that next() gave last.
  SKIPTILE_HD void describe(const Tile& tile, int first_query, ListRules& rules) const {
    int steps = tile.summarises ? ListRules::kSummaries : ListRules::kPlain;
    SKIPTILE_UNROLL
    for (int box = 0; box < Tile::kBoxes; ++box) {
      if (tile.summarises) {
        const int word = summary_word_ - Tile::kBoxes + box;
        const int blocks = sight_.keys / kBlockKeys - word * kWordBlocks;
        rules.boxes[box].shown = blocks > 0 ? Sight::lowest(blocks) & ~list_[word] : 0;
        continue;
      }
      const uint64_t shown = real_rows(tile, box);
      const int reach = sight_.reach(first_query, 0) - tile.rows[box];
      if (shown != ~0ULL || reach < kBlockKeys) steps = ListRules::kHide;
      rules.boxes[box] = {shown, reach};
    }
    rules.steps = steps;
  }

 private:
  static_assert(kWordBlocks * kBlockRuns == kBlockKeys, "a word stands for a box of summaries");

  SKIPTILE_HD int next_block_row() {
    constexpr int kWordKeys = kWordBlocks * kBlockKeys;
    while (pending_ == 0) {
      if ((word_ + 1) * kWordKeys >= sight_.keys) return Tile::kNoRow;
      pending_ = list_[++word_];
    }
    const int bit = count_bits((pending_ - 1) & ~pending_);
    pending_ &= pending_ - 1;
    return word_ * kWordKeys + bit * kBlockKeys;
  }

  const uint32_t* list_;
  Sight sight_;
  int word_ = -1;
  uint32_t pending_ = 0;
  int summary_word_ = 0;
};

// `next_job` must hold zero.
void attend_to_lists(const Context& context, ListParams params);

// False if TMA cannot address k or v.
bool launch_lists_on_hopper(const Context& context, const ListParams& params);

}  // namespace skiptile::attention
