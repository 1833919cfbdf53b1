#include "topk/problem.h"

namespace skiptile::topk {
namespace {

void check_q(const Checker& check, const Tensor& q, int rank) {
  check.tensor({"q", q}, rank);
  check.dtype({"q", q}, q.device.is_cuda() ? DTypes(kHalfTypes) : DTypes(kFloatTypes));
}

// q and k have a batch dimension here.
Problem checked_problem(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Config& config, std::optional<float> scale) {
  const int64_t head_dim = q.size(3);
  check.require(head_dim > 0 && head_dim % 8 == 0 && head_dim <= engine::kMaxHeadDim,
                "q has a head_dim of ", head_dim, ", but needs a multiple of 8 up to ",
                engine::kMaxHeadDim);
  engine::check_queries(check, q);
  check.require(k.size(2) > 0 && q.size(2) % k.size(2) == 0, "k has ", k.size(2),
                " heads, but their number must divide the ", q.size(2), " heads of q");
  check.in_range("G, the heads of q for each head of k,", q.size(2) / k.size(2), 1, kMaxGroup);
  check.in_range("block", config.block, 1, 1024);
  check.in_range("topk", config.topk, 1, kMaxTopk);

  Problem problem{engine::bind_inputs(check, q, k, v, scale), BlockRules(config)};
  problem.rows = static_cast<int>(q.size(0) * q.size(1));
  problem.group = static_cast<int>(q.size(2) / k.size(2));
  return problem;
}

}  // namespace

Problem packed_problem(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                       const Config& config, const Options& options,
                       std::optional<int64_t> total_k) {
  check_config(check, config);
  check_q(check, q, 3);
  check.tensor({"k", k}, 3);
  check.shaped({"k", k}, {k.size(0), k.size(1), q.size(2)});
  check.shaped({"v", v}, shape_of(k));
  check.same_dtype({"k", k}, {"q", q});
  check.same_dtype({"v", v}, {"q", q});
  check.in_range("the number of tokens of k", k.size(0), 0, engine::kMaxTokens);

  Problem problem = checked_problem(check, q.unsqueezed(0), k.unsqueezed(0), v.unsqueezed(0),
                                    config, options.scale);
  problem.sequences = SequenceTable(check, packed(options.sequences), q.size(0), total_k);
  check.in_range("the number of keys in a sequence (max_seqlen_k)", problem.sequences.longest_k(),
                 0, kMaxKeys);
  check.in_range("kv_heads times the number of queries and sequences",
                 k.size(1) * (q.size(0) + problem.sequences.count()), 0);
  problem.host_knows_lengths = !options.sequences.cu_seqlens_q && !options.sequences.cu_seqlens_k;
  problem.longest_q = lesser(problem.sequences.longest_q(), problem.rows);
  problem.longest_k =
      static_cast<int>(lesser<int64_t>(problem.sequences.longest_k(), total_k.value_or(kMaxKeys)));
  return problem;
}

Problem packed_problem(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                       const Config& config, const Options& options) {
  return packed_problem(check, q, k, v, config, options, k.size(0));
}

int64_t check_new_tokens(const Checker& check, const Tensor& q) {
  check_q(check, q, 4);
  check.in_range("the number of new tokens in q", q.size(1), 0, 64);
  return greater<int64_t>(q.size(1), 1);
}

Problem paged_problem(const Checker& check, const Tensor& q, Argument k, const Tensor& v,
                      const Paging& paging, const Config& config, std::optional<float> scale) {
  check.require(paging.batch == q.size(0), "page_table has ", paging.batch,
                " rows, but needs one for each of the ", q.size(0), " sequences of q");
  const Tensor& keys = *k.tensor;
  check.shaped(k, {keys.size(0), keys.size(1), keys.size(2), q.size(3)});
  check.same_dtype(k, {"q", q});
  check.in_range("batch times new tokens times heads", q.size(0) * q.size(1) * q.size(2), 0);

  Problem problem = checked_problem(check, q, keys, v, config, scale);
  problem.paged = true;
  problem.paging = paging;
  problem.longest_q = problem.shape.queries;
  problem.longest_k = paging.capacity;
  for (int sequence = 0; sequence < paging.batch && !q.device.is_cuda(); ++sequence) {
    paging.pages_are_good(sequence, paging.length(sequence), 0, 1);
  }
  return problem;
}

void bind_key_mask(const Checker& check, const std::optional<Tensor>& key_mask, Problem& problem) {
  if (!key_mask) return;
  const Argument mask("key_mask", key_mask);
  if (problem.paged) {
    check.shaped(mask, {problem.paging.batch, problem.paging.capacity});
  } else {
    check.shaped(mask, {problem.shape.keys});
  }
  check.dtype(mask, kBoolOnly);
  problem.key_mask = IndexView(problem.paged ? *key_mask : key_mask->unsqueezed(0));
}

}  // namespace skiptile::topk
