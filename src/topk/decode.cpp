#include "core/backend.h"
#include "topk/steps.h"

namespace skiptile::topk {
namespace {

constexpr char kOperation[] = "topk.decode";

Steps steps_of(const DecodeOptions& options) { return options.blocks ? kAttend : kBoth; }

Problem decode_problem(const Checker& check, const Tensor& q, const PagedCache& cache,
                       const Pages& pages, const Config& config, const DecodeOptions& options) {
  check_config(check, config);
  const int64_t shortest = check_new_tokens(check, q);
  const Paging paging = options.blocks ? check_paging(check, {"cache.k", cache.k},
                                                      {"cache.v", cache.v}, pages, shortest)
                                       : check_paging(check, cache, pages, config, shortest);
  Problem problem =
      paged_problem(check, q, {"cache.k", cache.k}, cache.v, paging, config, options.scale);
  if (options.blocks) {
    bind_key_mask(check, options.key_mask, problem);
  } else {
    check.require(!options.key_mask, "key_mask is given, so blocks are needed");
    bind_rule(check, config, kBoth, problem);
  }
  return problem;
}

}  // namespace

size_t decode_workspace_bytes(const Tensor& q, const PagedCache& cache, const Tensor& page_table,
                              const Tensor& lengths, const Config& config,
                              const DecodeOptions& options) {
  const Context context{q.device};
  const Problem problem =
      decode_problem({kOperation, context}, q, cache, {page_table, lengths}, config, options);
  return Scratch(problem, config, steps_of(options), q.device).bytes;
}

void decode(const Context& context, const Tensor& q, const PagedCache& cache,
            const Tensor& page_table, const Tensor& lengths, const Config& config,
            const Tensor& out, Workspace workspace, const DecodeOptions& options) {
  const Checker check(kOperation, context);
  const Problem problem = decode_problem(check, q, cache, {page_table, lengths}, config, options);
  const Outputs outputs = check_outputs(check, q, out, options.lse);
  const Scratch scratch(problem, config, steps_of(options), q.device, workspace.data);
  const Tensor lists =
      options.blocks ? check_lists(check, problem, *options.blocks) : scratch.blocks;
  const Tensor bytes = check.workspace(workspace, scratch.bytes);
  check.disjoint({{"out", out}, {"lse", options.lse}, {"workspace", bytes}},
                 {{"q", q},
                  {"cache.k", cache.k},
                  {"cache.v", cache.v},
                  options.blocks ? Argument("blocks", options.blocks)
                                 : Argument("cache.compressed", cache.compressed),
                  {"key_mask", options.key_mask},
                  {"page_table", page_table},
                  {"lengths", lengths}});
  if (problem.rows == 0) return;
  const AttendParams params = attend_params(check, problem, outputs, scratch, lists);
  if (options.blocks) {
    check_entries(check, params);
  } else {
    run(context, select_params(problem, config, scratch, lists, cache.compressed));
  }
  run(context, params);
  keep_nan_from_neighbours(context, {&params, 1});
}

}  // namespace skiptile::topk
