// Scoring compressed keys, pooling the scores and choosing blocks.
#pragma once

#include "core/isa.h"
#include "topk/problem.h"

namespace skiptile::topk {

enum class Pass { kSums, kShares };

// A pass's keys, divided among thread blocks.
struct KeySplits {
  int keys = 0;
  int count = 0;

  // At most `most` splits of each item's keys, chosen to fill whole waves of `resident` blocks.
  static KeySplits even(int keys, int most, int items, int resident);
};

// How selection divides its work and its workspace. On a GPU an item is a tile of queries and a kv
// head, and only one chunk of items has its scores in memory at a time.
struct SelectPlan {
  static constexpr int kWarps = 4;
  static constexpr int kWarpColumns = 64;  // (token, head) pairs
  static constexpr int kColumns = kWarps * kWarpColumns;
  static constexpr int kMaxKeptPairs = 64;
  static constexpr int kTileKeys = 64;
  static constexpr int kWideTileKeys = 128;
  static constexpr int kMaxSplitKeys = 2048;
  static constexpr int kCoarseSplitKeys = 1024;    // where the logits are kept
  static constexpr int kSharedCandidates = 24064;  // that any GPU can rank in shared memory
  static constexpr int kCpuHeads = 4;              // scored at once

  int pitch = 0;         // keys in a row of scores
  int pooled_shift = 0;  // a score of an indexer's is the highest of 2^this keys
  int lists = 1;         // of a token and kv head, each with its own row
  int blocks = 0;        // a bound on a query's candidates
  int group_shift = 0;   // log2 of the group, padded
  int kept_pairs = 0;    // with few queries, the first pass keeps this many logits for each key
  int tile_rows = 1;
  int slots = 0;
  KeySplits sums;       // of the first pass
  KeySplits shares;     // of the second, which is an indexer's only one
  int scores_at = 0;    // in an item's floats, after the first pass's sums
  int chunk_items = 0;  // on the CPU, workers
  int64_t item_floats = 0;
  int64_t coarse_rows = 0;  // that a GPU averages before its first pass

  SelectPlan() = default;
  SelectPlan(const Problem& problem, Device device, int coarse = 1);

  // For a GPU's chunk that begins at `first_item`. Shorter rows leave room for more items.
  SelectPlan for_chunk(const Problem& problem, int first_item) const;

  // Those that the engine does not take.
  int item_count(const Problem& problem) const;

  SKIPTILE_HD KeySplits splits(Pass pass) const { return pass == Pass::kSums ? sums : shares; }
  SKIPTILE_HD int columns() const { return kept_pairs > 0 ? kept_pairs : kColumns; }
  SKIPTILE_HD int row_floats() const { return pitch >> pooled_shift; }
  // The longest items come first.
  SKIPTILE_HD int slot_of(int item, int kv_heads) const { return slots - 1 - item / kv_heads; }

 private:
  void size_rows(const Problem& problem, int keys);
  int64_t token_floats() const;
};

// What a query that cannot take every block chooses from: the blocks between the forced ones.
struct Choice {
  int own;  // the query's block
  int first;
  int candidates;
  int wanted;
  int visible;  // compressed keys

  SKIPTILE_HD Choice(const BlockRules& rules, int position)
      : own(position < 0 ? -1 : rules.block.quotient(position)),
        first(rules.init_blocks),
        candidates(own + 1 - rules.local_blocks - first),
        wanted(rules.topk - rules.local_blocks - first),
        visible(rules.windows_in(position + 1)) {}

  SKIPTILE_HD bool takes_all() const { return candidates <= wanted; }
  SKIPTILE_HD bool needs_scores() const { return !takes_all() && wanted > 0; }

  // The compressed keys whose scores some candidate pools.
  SKIPTILE_HD int pooled_keys(const BlockRules& rules) const {
    return lesser(visible, (first + candidates) * rules.step);
  }

  // A candidate's score as an integer of the same order. Scores are not negative; NaN is highest.
  SKIPTILE_HD uint32_t rank(const BlockRules& rules, int candidate, const float* scores) const {
    const float pooled =
        rules.pool(first + candidate, visible, 0, [&](int key) { return scores[key]; });
    return bits_as<uint32_t>(pooled) & 0x7fffffffU;
  }

  // Whether entry `at` of the list is known without scores, and if so its block.
  SKIPTILE_HD bool is_fixed(int at) const {
    return takes_all() || at < first || at >= first + wanted;
  }
  SKIPTILE_HD int fixed_block(int at) const {
    if (takes_all()) return at <= own ? at : -1;
    return at < first ? at : at + candidates - wanted;
  }
};

struct SelectParams : Problem {
  SelectPlan plan;
  float* scratch = nullptr;
  BlockLists out;
  Heads compressed;
  // The first pass sums over coarse keys, whose windows are `coarse` times as long and far apart.
  int coarse = 1;
  BlockRules coarse_rules;
  Heads coarse_keys;            // if the plan has rows for them
  const float* sums = nullptr;  // natural logarithms [heads, rows], in place of a first pass

  // A query of a short sequence chooses as the last one does that takes every block.
  SKIPTILE_HD Choice choice(const QueryTile& tile, int token) const {
    const int position = tile.first_position + token;
    if (!is_short(tile)) return {rules, position};
    return {rules, static_cast<int>(lesser<int64_t>(position, rules.dense_end() - 1))};
  }

  // The keys that a token needs from the first pass, and from the second.
  SKIPTILE_HD int summed_keys(const QueryTile& tile, int token) const {
    if (!choice(tile, token).needs_scores()) return 0;
    return coarse_rules.windows_in(tile.first_position + token + 1);
  }
  SKIPTILE_HD int scored_keys(const QueryTile& tile, int token) const {
    if (indexer != Indexer::kNone) {
      const int visible = rules.windows_in(tile.first_position + token + 1);
      return visible > rules.topk * rules.step ? visible : 0;
    }
    const Choice found = choice(tile, token);
    return found.needs_scores() ? found.pooled_keys(rules) : 0;
  }

  SKIPTILE_HD bool is_coarse(Pass pass) const { return pass == Pass::kSums && coarse > 1; }

  SKIPTILE_HD int64_t first_coarse(const QueryTile& tile) const {
    if (paged) return int64_t{tile.sequence} * coarse_rules.windows_in(paging.capacity);
    return coarse_rules.stride.quotient(static_cast<int>(tile.k_begin));
  }

  SKIPTILE_HD RowPlace compressed_place(int sequence, int64_t first, int key, int kv_head) const {
    return window_place(compressed, sequence, first, key, kv_head);
  }
};

inline constexpr uint32_t kHighestRank = 0xfffffffe;  // so that a search's range fits 32 bits

// A rank that at least `wanted` candidates reach and at most `wanted` exceed. count(rank) is how
// many reach it. The search stops at the first rank that exactly `wanted` reach.
template <class Count>
SKIPTILE_HD uint32_t find_threshold(uint32_t lowest, uint32_t highest, int wanted,
                                    const Count& count) {
  while (lowest < highest) {
    const uint32_t middle = lowest + (highest - lowest + 1) / 2;
    const int reached = count(middle);
    if (reached == wanted) return middle;
    if (reached > wanted) {
      lowest = middle;
    } else {
      highest = middle - 1;
    }
  }
  return lowest;
}

void run_cuda(const Context& context, const SelectParams& params);
template <Isa>
void run_cpu(const SelectParams& params);

}  // namespace skiptile::topk
