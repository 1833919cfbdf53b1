#include "topk/problem.h"

namespace skiptile::topk {
namespace {

// q and k have a batch dimension here.
Problem checked_problem(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Config& config, std::optional<float> scale) {
  const int64_t head_dim = q.size(3);
  check.require(head_dim > 0 && head_dim % 8 == 0 && head_dim <= kMaxHeadDim,
                "q has a head_dim of ", head_dim, ", but needs a multiple of 8 up to ",
                kMaxHeadDim);
  engine::check_queries(check, q);
  check.require(k.size(2) > 0 && q.size(2) % k.size(2) == 0, "k has ", k.size(2),
                " heads, but their number must divide the ", q.size(2), " heads of q");
  check.in_range("G, the heads of q for each head of k,", q.size(2) / k.size(2), 1, kMaxGroup);
  check.require(config.block % kPieceKeys == 0 && config.block <= 1024, "block is ", config.block,
                ", but must be a multiple of 32 up to 1024");
  check.in_range("topk", config.topk, 1, kMaxListed);

  Problem problem{engine::bind_inputs(check, q, k, v, scale), BlockRules(config)};
  problem.rows = static_cast<int>(q.size(0) * q.size(1));
  problem.group = static_cast<int>(q.size(2) / k.size(2));
  return problem;
}

}  // namespace

Problem packed_problem(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                       const Config& config, const Options& options) {
  check_config(check, config);
  check.tensor({"q", q}, 3);
  check.dtype({"q", q}, q.device.is_cuda() ? DTypes(kHalfTypes) : DTypes(kFloatTypes));
  check.tensor({"k", k}, 3);
  check.shaped({"k", k}, {k.size(0), k.size(1), q.size(2)});
  check.shaped({"v", v}, shape_of(k));
  check.same_dtype({"k", k}, {"q", q});
  check.same_dtype({"v", v}, {"q", q});
  check.in_range("the number of tokens of k", k.size(0), 0, engine::kMaxTokens);

  Problem problem = checked_problem(check, q.unsqueezed(0), k.unsqueezed(0), v.unsqueezed(0),
                                    config, options.scale);
  problem.sequences = SequenceTable(check, packed(options.sequences), q.size(0), k.size(0));
  check.in_range("the number of keys in a sequence (max_seqlen_k)", problem.sequences.longest_k(),
                 0, kMaxKeys);
  check.in_range("kv_heads times the number of queries and sequences",
                 k.size(1) * (q.size(0) + problem.sequences.count()), 0);
  problem.longest_q = lesser(problem.sequences.longest_q(), problem.rows);
  problem.longest_k = lesser(problem.sequences.longest_k(), problem.shape.keys);
  return problem;
}

Problem paged_problem(const Checker& check, const Tensor& q, const PagedCache& cache,
                      const Tensor& page_table, const Tensor& lengths, const Config& config,
                      std::optional<float> scale) {
  check.tensor({"q", q}, 4);
  check.dtype({"q", q}, q.device.is_cuda() ? DTypes(kHalfTypes) : DTypes(kFloatTypes));
  check.in_range("the number of new tokens in q", q.size(1), 0, 64);
  const Paging paging =
      check_paging(check, cache, page_table, lengths, config, greater<int64_t>(q.size(1), 1));
  check.shaped({"page_table", page_table}, {q.size(0), page_table.size(1)});
  check.shaped({"cache.k", cache.k},
               {cache.k.size(0), cache.k.size(1), cache.k.size(2), q.size(3)});
  check.same_dtype({"cache.k", cache.k}, {"q", q});
  check.in_range("batch times new tokens times heads", q.size(0) * q.size(1) * q.size(2), 0);

  Problem problem = checked_problem(check, q, cache.k, cache.v, config, scale);
  problem.paged = true;
  problem.paging = paging;
  problem.longest_q = problem.shape.queries;
  problem.longest_k = paging.capacity;
  for (int sequence = 0; sequence < paging.batch && !q.device.is_cuda(); ++sequence) {
    paging.pages_are_good(sequence, paging.length(sequence), 0, 1);
  }
  return problem;
}

}  // namespace skiptile::topk
