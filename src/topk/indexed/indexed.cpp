#include "topk/indexed/indexed.h"

#include "core/backend.h"
#include "topk/steps.h"

namespace skiptile::topk {
namespace {

constexpr char kOperation[] = "topk.select_indexed";

Problem on_pages(const Checker& check, const Tensor& q, const Tensor& k, const Config& config,
                 const IndexedOptions& options, const Pages& pages) {
  refuse_packed_pages(check, options.sequences);
  check.require(!options.offsets, "page_table is given, so k must have no offsets");
  const int64_t shortest = check_new_tokens(check, q);
  check.tensor({"k", k}, 4);
  check.in_range("the number of keys in a page of k", k.size(1), 1, kMaxKeys / config.stride);
  Tensor tokens = k;  // lengths count tokens
  tokens.shape[1] *= config.stride;
  const Paging paging(check, tokens, pages.page_table, pages.lengths, shortest, kMaxKeys);
  return paged_problem(check, q, {"k", k}, k, paging, config, std::nullopt);
}

Problem on_rows(const Checker& check, const Tensor& q, const Tensor& k, const Config& config,
                const IndexedOptions& options) {
  const bool is_by_token = config.stride == 1 && !options.offsets;
  const Problem problem = packed_problem(check, q, k, k, config, {options.sequences},
                                         is_by_token ? std::optional(k.size(0)) : std::nullopt);
  check.shaped({"the offsets of k", options.offsets}, {problem.sequences.count() + 1});
  check.dtype({"the offsets of k", options.offsets}, kIndexTypes);
  if (is_by_token || options.offsets) return problem;
  check.require(!options.sequences.cu_seqlens_q && !options.sequences.cu_seqlens_k,
                "the batch is packed and stride is ", config.stride, ", so k needs its offsets");
  const int runs = problem.rules.windows_in(problem.longest_k);
  check.require(k.size(0) == runs, "k has ", k.size(0), " keys, but the ", problem.longest_k,
                " tokens of max_seqlen_k make ", runs, " runs of ", config.stride);
  return problem;
}

Problem indexed_problem(const Checker& check, const Tensor& q, const Tensor& k,
                        const Config& config, const IndexedOptions& options) {
  check_config(check, config);
  check.require(config.indexer != Indexer::kNone, "config has no indexer, but needs one");
  Problem problem = options.pages ? on_pages(check, q, k, config, options, *options.pages)
                                  : on_rows(check, q, k, config, options);
  check.require(problem.shape.kv_heads == 1, "k has ", problem.shape.kv_heads,
                " heads, but needs 1");
  check.require(!options.key_mask || (config.stride == 1 && !options.offsets),
                "key_mask is given, so stride must be 1 and k must have no offsets");
  bind_key_mask(check, options.key_mask, problem);
  problem.indexer = config.indexer;
  problem.log2_scale = 1;  // only the order of the scores matters
  return problem;
}

}  // namespace

size_t select_indexed_workspace_bytes(const Tensor& q, const Tensor& k, const Config& config,
                                      const IndexedOptions& options) {
  const Context context{q.device};
  const Problem problem = indexed_problem({kOperation, context}, q, k, config, options);
  return Scratch(problem, config, kSelect, q.device).bytes;
}

void select_indexed(const Context& context, const Tensor& q, const Tensor& k, const Config& config,
                    const Tensor& blocks, Workspace workspace, const IndexedOptions& options) {
  const Checker check(kOperation, context);
  const Problem problem = indexed_problem(check, q, k, config, options);
  const Scratch scratch(problem, config, kSelect, q.device, workspace.data);
  const int lists = scratch.select_plan.lists;
  check_chosen(check, blocks, {lists, problem.rows, config.topk + (config.stride > 1 ? 1 : 0)});
  const Tensor bytes = check.workspace(workspace, scratch.bytes);
  const Pages pages = options.pages.value_or(Pages{q, q});
  check.disjoint({{"out", blocks}, {"workspace", bytes}},
                 {{"q", q},
                  {"k", k},
                  {"the offsets of k", options.offsets},
                  {"key_mask", options.key_mask},
                  {"page_table", pages.page_table},
                  {"lengths", pages.lengths},
                  {"cu_seqlens_q", options.sequences.cu_seqlens_q},
                  {"cu_seqlens_k", options.sequences.cu_seqlens_k}});
  IndexedParams params{
      select_params(problem, config, scratch, blocks, problem.paged ? k : k.unsqueezed(0))};
  if (options.offsets) {
    params.offsets = IndexView(*options.offsets);
    params.bad_offsets = check.fault(
        "the offsets of k give a sequence rows {} to {}, but it needs {} of the {} rows");
    check_offsets(check, params);
  }
  if (problem.rows == 0) return;
  if (!problem.paged) {
    PrepareParams outside{problem, {}, BlockLists(blocks)};
    outside.shape.kv_heads = lists;
    run(context, outside);
  }
  run(context, params);
}

}  // namespace skiptile::topk
