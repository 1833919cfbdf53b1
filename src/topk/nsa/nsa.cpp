#include "topk/nsa/nsa.h"

#include "core/backend.h"
#include "topk/compress/compress.h"
#include "topk/steps.h"

namespace skiptile::topk {
namespace {

constexpr char kOperation[] = "topk.nsa";
constexpr Steps kNsa{.select = true, .attend = true, .branches = true};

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
  const bool can_read_lengths = problem.host_knows_lengths || !k.device.is_cuda();
  for (int index = 0; can_read_lengths && index < problem.sequences.count(); ++index) {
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
  check_config(check, config);
  Problem problem = options.pages ? on_pages(check, inputs, config, options, *options.pages)
                                  : on_rows(check, inputs, config, options);
  bind_rule(check, config, kNsa, problem);
  const auto check_like = [&](Argument tensor, Argument model) {
    check.shaped(tensor, shape_of(*model.tensor));
    check.same_dtype(tensor, model);
  };
  check_like({"v_compressed", inputs.v_compressed}, {"k_compressed", inputs.k_compressed});
  check_like({"k_window", inputs.k_window}, {"k", inputs.k});
  check_like({"v_window", inputs.v_window}, {"k", inputs.k});
  Tensor gates = inputs.q;
  gates.shape[gates.rank - 1] = kBranches;
  check.shaped({"gates", inputs.gates}, shape_of(gates));
  check.dtype({"gates", inputs.gates}, kFloatTypes);
  check.in_range("window", options.window, 0);
  return problem;
}

// Hopper's engine can attend to the compressed keys before the blocks are chosen. Selection then
// takes that softmax's sums in place of its first pass.
MaskedParams compressed_pass(const AttendParams& branch, const Scratch& scratch) {
  MaskedParams pass{engine_call(branch, branch, scratch, branch.longest_k), branch.rules};
  pass.shape.keys = static_cast<int>(lesser(branch.compressed_rows, kMaxInt32));
  pass.offsets = static_cast<const int32_t*>(scratch.compressed.offsets.data);
  pass.lse = scratch.sums;
  pass.lse_strides[1] = branch.rows;
  pass.lse_strides[2] = 1;
  return pass;
}

// Each adds to what the one before left in `out`.
void run_branches(const Context& context, const NsaParams& params, SelectParams selection,
                  const Scratch& scratch) {
  const auto branch_on = [&](Branch which, const Heads& k, const Heads& v) {
    AttendParams branch = params;
    branch.branch = which;
    branch.plan = AttendPlan(params, context.device, which);
    branch.k = k;
    branch.v = v;
    return branch;
  };
  const AttendParams branches[] = {
      branch_on(Branch::kCompressed, params.k_compressed, params.v_compressed),
      branch_on(Branch::kSelected, params.k, params.v),
      branch_on(Branch::kWindow, params.k_window, params.v_window)};
  const MaskedParams pass = compressed_pass(branches[0], scratch);
  const bool has_pass = !params.paged && is_worth_masking(context, pass);
  if (has_pass) run_masked_pass(context, pass);
  if (has_pass && selection.coarse == 1) selection.sums = scratch.sums;
  run(context, selection);
  for (int branch = has_pass ? 1 : 0; branch < (params.window > 0 ? 3 : 2); ++branch) {
    run(context, branches[branch]);
  }
  keep_nan_from_neighbours(context, branches);
}

}  // namespace

size_t nsa_workspace_bytes(const NsaInputs& inputs, const Config& config,
                           const NsaOptions& options) {
  const Context context{inputs.q.device};
  const Problem problem = nsa_problem({kOperation, context}, inputs, config, options);
  return Scratch(problem, config, kNsa, context.device).bytes;
}

void nsa(const Context& context, const NsaInputs& inputs, const Config& config, const Tensor& out,
         Workspace workspace, const NsaOptions& options) {
  const Checker check(kOperation, context);
  Problem problem = nsa_problem(check, inputs, config, options);
  const auto& [q, k, v, k_compressed, v_compressed, gates, k_window, v_window] = inputs;
  Outputs outputs = check_outputs(check, q, out, std::nullopt);
  const Scratch scratch(problem, config, kNsa, context.device, workspace.data);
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
  if (!problem.paged) {
    outputs.saw_nan = scratch.saw_nan;
    problem.offsets = IndexView(scratch.compressed.offsets);
    problem.compressed_rows = k_compressed.size(0);
    problem.bad_offsets = check.fault(
        "a sequence has rows {} to {} of k_compressed for its {} full windows, but there are {}");
    PrepareParams prepare{problem, outputs, {}, scratch.segments, scratch.next_job};
    prepare.first_position = problem.longest_k;  // so that the segments are whole sequences
    run(context, prepare);
    // Selection reports offsets that pass the last row.
    run(context, WindowOffsets(problem.sequences, config, scratch.compressed.offsets, kMaxInt32));
  }
  const SelectParams selection =
      select_params(problem, config, scratch, scratch.blocks, batched(k_compressed));
  NsaParams params{attend_params(check, problem, outputs, scratch, scratch.blocks),
                   selection.compressed, Heads(batched(v_compressed)),
                   Heads(batched(k_window.value_or(k))), Heads(batched(v_window.value_or(v)))};
  params.window = static_cast<int>(options.window);
  params.gates = Heads(batched(gates));
  params.gates_dtype = gates.dtype;
  if (context.device.is_cuda()) return run_branches(context, params, selection, scratch);
  run_on_cpu(selection);
  run_on_cpu(params);
}

}  // namespace skiptile::topk
