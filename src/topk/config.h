#pragma once

#include "core/checker.h"
#include "skiptile/topk.h"

namespace skiptile::topk {

void check_config(const Checker& check, const Config& config);

// Which compressed keys a block pools, and which blocks a query is forced to take or leave.
struct BlockRules {
  Divisor block;
  int overlap;  // compressed keys whose windows cover one key: kernel / stride
  int step;     // compressed keys from one block to the next: block / stride
  int init_blocks;
  int local_blocks;
  bool sum;

  BlockRules() = default;
  explicit BlockRules(const Config& config)
      : block(config.block),
        overlap(static_cast<int>(config.kernel / config.stride)),
        step(static_cast<int>(config.block / config.stride)),
        init_blocks(static_cast<int>(config.init_blocks)),
        local_blocks(static_cast<int>(config.local_blocks)),
        sum(config.pooling == Pooling::kSum) {}

  SKIPTILE_HD int window() const { return overlap + step - 1; }
  SKIPTILE_HD int first_column(int block_index) const { return block_index * step - (overlap - 1); }

  // A box of `overlap` convolved with a box of `step`.
  SKIPTILE_HD float weight(int offset) const {
    return static_cast<float>(lesser(lesser(offset + 1, window() - offset), lesser(overlap, step)));
  }

  SKIPTILE_HD bool is_forced(int block_index, int own_block) const {
    return block_index < init_blocks ||
           (block_index <= own_block && block_index > own_block - local_blocks);
  }
};

}  // namespace skiptile::topk
