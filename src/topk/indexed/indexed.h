// Choosing blocks by the scores of a model's own indexer.
#pragma once

#include "topk/select/select.h"

namespace skiptile::topk {

// The indexer's heads are one group, and its keys stand where compressed keys would.
struct IndexedParams : SelectParams {};

// A query chooses among the blocks in which it sees a key of the indexer.
struct IndexedChoice {
  static constexpr uint32_t kAbsent = 0;  // the rank of a block that is all padding

  int visible;  // keys
  int blocks;
  int unfinished;  // the query's own block, if it has no key yet and so comes on top; or else -1

  SKIPTILE_HD IndexedChoice(const BlockRules& rules, int position)
      : visible(rules.windows_in(position + 1)),
        blocks(ceil_div(visible, rules.step)),
        unfinished(position >= blocks * rules.block.value() ? blocks : -1) {}

  // A block's highest score_of(key), of either sign, as an integer of the same order. NaN is above
  // any number, and a forced block above that.
  template <class ScoreOf>
  SKIPTILE_HD uint32_t rank(const IndexedParams& params, const QueryTile& tile, int block,
                            const ScoreOf& score_of) const {
    const BlockRules& rules = params.rules;
    bool has_key = false;
    const float pooled = rules.pool(block, visible, -kInfinity, [&](int key) {
      const bool is_real = params.is_real(tile, key);
      has_key |= is_real;
      return is_real ? score_of(key) : -kInfinity;
    });
    return has_key ? rank_of(rules, block, pooled) : kAbsent;
  }

  SKIPTILE_HD uint32_t rank_of(const BlockRules& rules, int block, float pooled) const {
    if (rules.is_forced(block, blocks - 1)) return kHighestRank;
    constexpr uint32_t kSign = 0x80000000;
    constexpr uint32_t kNan = 0x7f800001;
    const uint32_t magnitude = lesser(bits_as<uint32_t>(pooled) & ~kSign, kNan);
    return pooled < 0 ? kSign - magnitude : kSign + magnitude;
  }
};

void run_cuda(const Context& context, const IndexedParams& params);
template <Isa>
void run_cpu(const IndexedParams& params);

}  // namespace skiptile::topk
