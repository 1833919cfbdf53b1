#pragma once

#include "core/isa.h"
#include "topk/batches.h"
#include "topk/config.h"

namespace skiptile::topk {

struct BlockScoresParams {
  const void* scores;
  DType dtype;
  int64_t score_strides[3];
  float* out;
  int64_t out_strides[3];
  int heads;
  int rows;
  int columns;
  int blocks;
  BlockRules rules;
  SequenceTable sequences;
  // InfLLM-v2's rules: blocks after the query's keep their scores, and absent columns count as 0.
  bool infllm;

  // The block of a row's query, or -1 for a row outside every sequence.
  SKIPTILE_HD int own_block(int row) const {
    const Sequence sequence = sequences.around(row);
    return sequence.holds(row) ? rules.block.quotient(sequence.position(row)) : -1;
  }

  // No block from here on needs its scores read.
  SKIPTILE_HD int pooled_end(int own) const {
    if (own < 0) return 0;
    return infllm ? blocks : clamped(own - rules.local_blocks + 1, 0, blocks);
  }

  // What stands in for a column outside the tensor.
  SKIPTILE_HD float absent() const { return rules.sum || infllm ? 0.0F : -kInfinity; }

  // One block's score from column(j), which is asked only for columns inside the tensor.
  template <class Column>
  SKIPTILE_HD float pool(int block, const Column& column) const {
    return rules.pool(block, columns, absent(), column);
  }

  // The result for a block, given its pooled score.
  SKIPTILE_HD float finish(int block, int own, float pooled) const {
    if (own < 0) return 0.0F;
    if (!infllm && block > own) return -kInfinity;
    if (rules.is_forced(block, own)) return kInfinity;
    return greater(rules.first_column(block), 0) < columns ? pooled : 0.0F;
  }
};

// block_scores() by InfLLM-v2's rules, for skiptile.compat.transform_score.
void transform_score(const Context& context, const Tensor& scores, Config config,
                     const Tensor& cu_seqlens_q, const Tensor& out);

void run_cuda(const Context& context, const BlockScoresParams& params);
template <Isa>
void run_cpu(const BlockScoresParams& params);

}  // namespace skiptile::topk
