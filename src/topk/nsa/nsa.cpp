#include "topk/nsa/nsa.h"

#include "core/backend.h"
#include "topk/compress/compress.h"
#include "topk/steps.h"

namespace skiptile::topk {
namespace {

constexpr char kOperation[] = "topk.nsa";

Problem on_pages(const Checker& check, const NsaInputs& inputs, const Config& config,
                 const NsaOptions& options, const Pages& pages) {
  refuse_packed_pages(check, options.sequences);
  const Argument k("k", inputs.k);
  const Paging paging =
      check_paging(check, k, {"v", inputs.v}, pages, check_new_tokens(check, inputs.q));
  check_compressed_pages(check, {"k_compressed", inputs.k_compressed}, k, config);
  return paged_problem(check, inputs.q, k, inputs.v, paging, config, options.scale);
}

Problem on_rows(const Checker& check, const NsaInputs& inputs, const Config& config,
                const NsaOptions& options) {
  const Tensor& k = inputs.k;
  const Problem problem =
      packed_problem(check, inputs.q, k, inputs.v, config, {options.sequences, options.scale});
  const Argument compressed("k_compressed", inputs.k_compressed);
  check.tensor(compressed, 3);
  const int64_t rows = inputs.k_compressed.size(0);
  check.shaped(compressed, {rows, k.size(1), k.size(2)});
  check.same_dtype(compressed, {"k", k});
  int64_t needed = 0;
  for (int index = 0; index < problem.sequences.count(); ++index) {
    needed += problem.rules.windows_in(problem.sequences[index].k_length);
  }
  check.require(rows >= needed, "k_compressed has ", rows, " rows, but k has ", needed,
                " full windows");
  // More would mean that each sequence keeps a last, short window, and so begins elsewhere.
  const int64_t most = compressed_rows(k.size(0), config);
  check.require(problem.sequences.count() <= 1 || rows <= most, "k_compressed has ", rows,
                " rows, but compress_keys packs only full windows, into ", most);
  return problem;
}

Problem nsa_problem(const Checker& check, const NsaInputs& inputs, const Config& config,
                    const NsaOptions& options) {
  require_cpu(check, "it");
  check_config(check, config);
  Problem problem = options.pages ? on_pages(check, inputs, config, options, *options.pages)
                                  : on_rows(check, inputs, config, options);
  bind_rule(check, config, kBoth, problem);
  const auto check_like = [&](Argument tensor, Argument model) {
    check.shaped(tensor, shape_of(*model.tensor));
    check.same_dtype(tensor, model);
  };
  check_like({"v_compressed", inputs.v_compressed}, {"k_compressed", inputs.k_compressed});
  check_like({"k_window", inputs.k_window}, {"k", inputs.k});
  check_like({"v_window", inputs.v_window}, {"k", inputs.k});
  Tensor gates = inputs.q;
  gates.shape[gates.rank - 1] = NsaParams::kBranches;
  check.shaped({"gates", inputs.gates}, shape_of(gates));
  check.dtype({"gates", inputs.gates}, kFloatTypes);
  check.in_range("window", options.window, 0);
  return problem;
}

}  // namespace

size_t nsa_workspace_bytes(const NsaInputs& inputs, const Config& config,
                           const NsaOptions& options) {
  const Context context{inputs.q.device};
  const Problem problem = nsa_problem({kOperation, context}, inputs, config, options);
  return Scratch(problem, config, kBoth, context.device).bytes;
}

void nsa(const Context& context, const NsaInputs& inputs, const Config& config, const Tensor& out,
         Workspace workspace, const NsaOptions& options) {
  const Checker check(kOperation, context);
  const Problem problem = nsa_problem(check, inputs, config, options);
  const auto& [q, k, v, k_compressed, v_compressed, gates, k_window, v_window] = inputs;
  const Outputs outputs = check_outputs(check, q, out, std::nullopt);
  const Scratch scratch(problem, config, kBoth, context.device, workspace.data);
  const Tensor bytes = check.workspace(workspace, scratch.bytes);
  const Pages pages = options.pages.value_or(Pages{q, q});
  check.disjoint({{"out", out}, {"workspace", bytes}},
                 {{"q", q},
                  {"k", k},
                  {"v", v},
                  {"k_compressed", k_compressed},
                  {"v_compressed", v_compressed},
                  {"gates", gates},
                  {"k_window", k_window},
                  {"v_window", v_window},
                  {"page_table", pages.page_table},
                  {"lengths", pages.lengths},
                  {"cu_seqlens_q", options.sequences.cu_seqlens_q},
                  {"cu_seqlens_k", options.sequences.cu_seqlens_k}});
  if (problem.rows == 0) return;

  const auto batched = [&](const Tensor& x) { return problem.paged ? x : x.unsqueezed(0); };
  SelectParams selection =
      select_params(problem, config, scratch, scratch.blocks, batched(k_compressed));
  if (!problem.paged) {
    run_on_cpu(PrepareParams{problem, outputs});
    run_on_cpu(compress_params(k, config, scratch.compressed, problem.sequences));  // the offsets
    selection.offsets = IndexView(scratch.compressed.offsets);
  }
  run_on_cpu(selection);
  run_on_cpu(NsaParams{attend_params(check, problem, outputs, scratch, scratch.blocks),
                       selection.compressed, Heads(batched(v_compressed)), selection.offsets,
                       Heads(batched(k_window.value_or(k))), Heads(batched(v_window.value_or(v))),
                       static_cast<int>(options.window), Heads(batched(gates)), gates.dtype});
}

}  // namespace skiptile::topk
