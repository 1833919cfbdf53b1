#include "topk/block_scores/block_scores.h"

#include "core/backend.h"

namespace skiptile::topk {
namespace {

BlockScoresParams bind(const Checker& check, const Tensor& scores, const Config& config,
                       const Tensor& out, const Sequences& sequences) {
  check.tensor({"scores", scores}, 3);
  check.dtype({"scores", scores}, kFloatTypes);
  check.in_range("the number of heads", scores.size(0), 0);
  check.in_range("the number of compressed keys", scores.size(2), 0, kMaxPackedTokens);
  check.tensor({"out", out}, 3);
  check.dtype({"out", out}, kFloat32Only);

  BlockScoresParams params{};
  params.sequences = SequenceTable(check, packed(sequences), scores.size(1), std::nullopt);
  params.scores = scores.data;
  params.dtype = scores.dtype;
  params.out = static_cast<float*>(out.data);
  for (int dim = 0; dim < 3; ++dim) {
    params.score_strides[dim] = scores.stride(dim);
    params.out_strides[dim] = out.stride(dim);
  }
  params.heads = static_cast<int>(scores.size(0));
  params.rows = static_cast<int>(scores.size(1));
  params.columns = static_cast<int>(scores.size(2));
  params.rules = BlockRules(config);
  return params;
}

void pool_into(const Checker& check, BlockScoresParams& params, int64_t blocks,
               const Tensor& scores, const Tensor& out, const Sequences& sequences) {
  check.shaped({"out", out}, {params.heads, params.rows, blocks});
  check.disjoint({{"out", out}}, {{"scores", scores},
                                  {"cu_seqlens_q", sequences.cu_seqlens_q},
                                  {"cu_seqlens_k", sequences.cu_seqlens_k}});
  params.blocks = static_cast<int>(blocks);
  if (out.elements() != 0) run(check.context(), params);
}

}  // namespace

void block_scores(const Context& context, const Tensor& scores, const Config& config,
                  const Tensor& out, const Sequences& sequences) {
  const Checker check("topk.block_scores", context);
  check_config(check, config);
  BlockScoresParams params = bind(check, scores, config, out, sequences);
  const int64_t blocks = ceil_div(int64_t{params.sequences.longest_k()}, config.block);
  pool_into(check, params, blocks, scores, out, sequences);
}

void transform_score(const Context& context, const Tensor& scores, Config config,
                     const Tensor& cu_seqlens_q, const Tensor& out) {
  const Checker check("transform_score", context);
  config.topk = kMaxInt32;
  check_config(check, config);
  ++config.local_blocks;  // the original counts the blocks before the query's own
  const Sequences sequences{.cu_seqlens_q = cu_seqlens_q, .max_seqlen_q = kMaxPackedTokens};
  BlockScoresParams params = bind(check, scores, config, out, sequences);
  params.infllm = true;
  check.in_range("the number of blocks", out.size(2), 0, ceil_div(kMaxPackedTokens, config.block));
  pool_into(check, params, out.size(2), scores, out, sequences);
}

}  // namespace skiptile::topk
