#pragma once

#include "core/checker.h"
#include "skiptile/topk.h"

namespace skiptile::topk {

void check_config(const Checker& check, const Config& config);

// Which compressed keys a block pools, and which blocks a query is forced to take or leave.
struct BlockRules {
  Divisor block;
  Divisor stride;
  int kernel;
  int topk;
  int overlap;  // compressed keys whose windows cover one key: kernel / stride
  int step;     // compressed keys from one block to the next: block / stride
  int init_blocks;
  int local_blocks;
  bool sum;

  BlockRules() = default;
  explicit BlockRules(const Config& config)
      : block(config.block),
        stride(config.stride),
        kernel(static_cast<int>(config.kernel)),
        topk(static_cast<int>(config.topk)),
        overlap(static_cast<int>(config.kernel / config.stride)),
        step(static_cast<int>(config.block / config.stride)),
        init_blocks(static_cast<int>(config.init_blocks)),
        local_blocks(static_cast<int>(config.local_blocks)),
        sum(config.pooling == Pooling::kSum) {}

  // The compressed keys of a sequence's first `keys` keys.
  SKIPTILE_HD int windows_in(int keys) const {
    return keys < kernel ? 0 : stride.quotient(keys - kernel) + 1;
  }
  // Before this position a query takes every block that it can see.
  SKIPTILE_HD int64_t dense_end() const { return int64_t{topk} * block.value(); }

  SKIPTILE_HD int window() const { return overlap + step - 1; }
  SKIPTILE_HD int first_column(int block_index) const { return block_index * step - (overlap - 1); }

  // A box of `overlap` convolved with a box of `step`.
  SKIPTILE_HD float weight(int offset) const {
    return static_cast<float>(lesser(lesser(offset + 1, window() - offset), lesser(overlap, step)));
  }

  // One block's score from column(j), for 0 <= j < columns; `absent` stands in for the others.
  template <class Column>
  SKIPTILE_HD float pool(int block_index, int columns, float absent, const Column& column) const {
    const int first = first_column(block_index);
    float pooled = sum ? 0.0F : -kInfinity;
    for (int offset = 0; offset < window(); ++offset) {
      const int at = first + offset;
      const float score = at >= 0 && at < columns ? column(at) : absent;
      pooled = sum ? pooled + weight(offset) * score : max_keeping_nan(pooled, score);
    }
    return pooled;
  }

  SKIPTILE_HD bool is_forced(int block_index, int own_block) const {
    return block_index < init_blocks ||
           (block_index <= own_block && block_index > own_block - local_blocks);
  }
};

}  // namespace skiptile::topk
