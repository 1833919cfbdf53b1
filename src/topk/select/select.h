// Scoring compressed keys, pooling the scores and choosing blocks.
#pragma once

#include "core/isa.h"
#include "topk/problem.h"

namespace skiptile::topk {

// How selection divides its work and its workspace. On a GPU an item is a tile of queries and a kv
// head, and only one chunk of items has its scores in memory at a time.
struct SelectPlan {
  static constexpr int kWarps = 4;
  static constexpr int kWarpColumns = 64;  // (token, head) pairs
  static constexpr int kColumns = kWarps * kWarpColumns;
  static constexpr int kMaxKeptPairs = 64;
  static constexpr int kTileKeys = 64;
  static constexpr int kMaxSplitKeys = 2048;
  static constexpr int kSharedCandidates = 10240;  // more than this are ranked in the workspace
  static constexpr int kCpuHeads = 4;              // scored at once

  int pitch = 0;        // floats in a row of scores
  int blocks = 0;       // a bound on a query's candidates
  int group_shift = 0;  // log2 of the group, padded
  int kept_pairs = 0;   // with few queries, the first pass keeps this many logits for each key
  int tile_rows = 1;
  int slots = 0;
  int split_keys = 0;
  int splits = 0;
  int chunk_items = 0;  // on the CPU, workers
  int64_t item_floats = 0;

  SelectPlan() = default;
  SelectPlan(const Problem& problem, Device device);

  SKIPTILE_HD int columns() const { return kept_pairs > 0 ? kept_pairs : kColumns; }
};

struct SelectParams : Problem {
  SelectPlan plan;
  float* scratch = nullptr;
  BlockLists out;
  Heads compressed;
  IndexView offsets;  // of each packed sequence's compressed keys
  int64_t compressed_rows = 0;
  FaultSite bad_offsets;
  int coarse = 1;

  // A packed sequence's first compressed key; or -1, after reporting it, if it lacks some.
  SKIPTILE_HD int64_t first_compressed(int sequence, int k_length) const {
    if (paged) return 0;
    const int64_t begin = offsets(sequence);
    const int64_t end = offsets(sequence + 1);
    const int needed = rules.windows_in(k_length);
    if (0 <= begin && begin <= end && end <= compressed_rows && end - begin >= needed) return begin;
    bad_offsets.report(begin, end, needed, compressed_rows);
    return -1;
  }

  SKIPTILE_HD RowPlace compressed_place(int sequence, int64_t first, int key, int kv_head) const {
    return window_place(compressed, sequence, first, key, kv_head);
  }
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

// The last step of run_cuda(), for `items` items from `first_item` on.
void launch_choice(const Context& context, const SelectParams& params, int first_item, int items);

}  // namespace skiptile::topk
