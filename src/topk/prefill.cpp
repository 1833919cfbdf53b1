// The calls on a packed batch, as sequences of the kernels in compress.h, select.h and attend.h.
#include "core/backend.h"
#include "topk/compress/compress.h"
#include "topk/steps.h"

namespace skiptile::topk {
namespace {

// select(), attend() or attention() on a packed batch.
class PackedCall {
 public:
  PackedCall(const char* operation, const Context& context, const Tensor& q, const Tensor& k,
             const Tensor& v, const Config& config, const Options& options, Steps steps)
      : check_(operation, context),
        q_(q),
        k_(k),
        v_(v),
        config_(config),
        options_(options),
        steps_(steps),
        problem_(packed_problem(check_, q, k, v, config, options)) {
    steps_.compress = steps.select && !options.compressed;
    if (!steps.select) {
      bind_key_mask(check_, options.key_mask, problem_);
      return;
    }
    check_.require(!options.key_mask, "key_mask is given, but only attend takes it");
    bind_rule(check_, config, steps, problem_);
    if (options.compressed) check_compressed(*options.compressed);
  }

  size_t workspace_bytes() const { return Scratch(problem_, config_, steps_, q_.device).bytes; }

  void select(const Tensor& blocks, Workspace workspace) {
    check_chosen(check_, blocks, {k_.size(1), problem_.rows, config_.topk});
    const Scratch scratch = claim(workspace, blocks, std::nullopt, std::nullopt);
    const SelectParams selection = checked_selection(scratch, blocks);
    if (problem_.rows == 0) return;
    run(context(), PrepareParams{problem_, {}, BlockLists(blocks)});
    choose(scratch, selection);
  }

  void attend(const Tensor& blocks, const Tensor& out, Workspace workspace) {
    const Tensor lists = check_lists(check_, problem_, blocks);
    Outputs outputs = check_outputs(check_, q_, out, options_.lse);
    const Scratch scratch = claim(workspace, out, options_.lse, blocks);
    outputs.saw_nan = scratch.saw_nan;
    if (problem_.rows == 0) return;
    const AttendParams params = attend_params(check_, problem_, outputs, scratch, lists);
    check_entries(check_, params);
    run(context(), PrepareParams{problem_, outputs});
    run(context(), params);
    keep_nan_from_neighbours(context(), {&params, 1});
  }

  void attention(const Tensor& out, Workspace workspace) {
    Outputs outputs = check_outputs(check_, q_, out, options_.lse);
    const Scratch scratch = claim(workspace, out, options_.lse, std::nullopt);
    outputs.saw_nan = scratch.saw_nan;
    if (count_engine_queries(problem_, dense_end()) > 0) {
      problem_.first_position = static_cast<int>(dense_end());
    }
    const SelectParams selection = checked_selection(scratch, scratch.blocks);
    if (problem_.rows == 0) return;
    const AttendParams params = attend_params(check_, problem_, outputs, scratch, scratch.blocks);

    // The engine takes the first queries, and with a mask more of them.
    const auto masked_end = lesser<int64_t>(masked_pass_end(problem_), problem_.longest_k);
    const MaskedParams masked{engine_call(problem_, outputs, scratch, masked_end), problem_.rules,
                              params.lists, problem_.dense_len};
    const bool masks = masked_end > dense_end() && is_worth_masking(context(), masked);
    AttendParams later = params;
    if (masks) later.first_position = static_cast<int>(masked_end);
    const auto has_queries = [](const Problem& part) {
      return part.first_position == 0 || part.longest_k > part.first_position;
    };

    run(context(), PrepareParams{later, outputs, {}, scratch.segments, scratch.next_job});
    if (has_queries(selection)) choose(scratch, selection);
    if (masks) {
      run_masked_pass(context(), masked);
    } else if (problem_.first_position > 0 && problem_.sequences.count() > 0) {
      run(context(), engine_call(problem_, outputs, scratch, dense_end()));
    }
    if (has_queries(later)) run(context(), later);
    keep_nan_from_neighbours(context(), {&params, 1});
  }

 private:
  const Context& context() const { return check_.context(); }

  void check_compressed(const CompressedKeys& given) const {
    const Argument keys("the keys of compressed", given.keys);
    const Argument offsets("the offsets of compressed", given.offsets);
    check_.tensor(keys, 3);
    check_.shaped(keys, {given.keys.size(0), k_.size(1), k_.size(2)});
    check_.same_dtype(keys, {"q", q_});
    check_.shaped(offsets, {problem_.sequences.count() + 1});
    check_.dtype(offsets, kIndexTypes);
  }

  Scratch claim(Workspace workspace, const Tensor& out, const std::optional<Tensor>& lse,
                const std::optional<Tensor>& blocks) const {
    const Tensor bytes = check_.workspace(workspace, workspace_bytes());
    const CompressedKeys given = options_.compressed.value_or(CompressedKeys{q_, q_});
    check_.disjoint({{"out", out}, {"lse", lse}, {"workspace", bytes}},
                    {{"q", q_},
                     {"k", k_},
                     {"v", v_},
                     {"blocks", blocks},
                     {"key_mask", options_.key_mask},
                     {"compressed", given.keys},
                     {"compressed", given.offsets},
                     {"cu_seqlens_q", options_.sequences.cu_seqlens_q},
                     {"cu_seqlens_k", options_.sequences.cu_seqlens_k}});
    return {problem_, config_, steps_, q_.device, workspace.data};
  }

  SelectParams checked_selection(const Scratch& scratch, const Tensor& blocks) const {
    const auto [keys, offsets] = options_.compressed.value_or(scratch.compressed);
    SelectParams params = select_params(problem_, config_, scratch, blocks, keys.unsqueezed(0));
    params.offsets = IndexView(offsets);
    params.bad_offsets = check_.fault(
        "the offsets of compressed give a sequence rows {} to {}, but it needs {} of the {} rows");
    if (options_.compressed) check_offsets(check_, params);
    return params;
  }

  void choose(const Scratch& scratch, const SelectParams& selection) const {
    if (steps_.compress) {
      run_compression(context(), k_, config_, scratch.compressed, problem_.sequences);
    }
    run(context(), selection);
  }

  // Queries before this position attend to every key that they can see.
  int64_t dense_end() const {
    return greater<int64_t>(problem_.rules.dense_end(),
                            problem_.longest_k < problem_.dense_len ? problem_.longest_k : 0);
  }

  Checker check_;
  const Tensor& q_;
  const Tensor& k_;
  const Tensor& v_;
  const Config& config_;
  const Options& options_;
  Steps steps_;
  Problem problem_;
};

}  // namespace

size_t select_workspace_bytes(const Tensor& q, const Tensor& k, const Config& config,
                              const Options& options) {
  return PackedCall("topk.select", {q.device}, q, k, k, config, options, kSelect).workspace_bytes();
}

void select(const Context& context, const Tensor& q, const Tensor& k, const Config& config,
            const Tensor& blocks, Workspace workspace, const Options& options) {
  PackedCall("topk.select", context, q, k, k, config, options, kSelect).select(blocks, workspace);
}

size_t attend_workspace_bytes(const Tensor& q, const Tensor& k, const Config& config,
                              const Options& options) {
  return PackedCall("topk.attend", {q.device}, q, k, k, config, options, kAttend).workspace_bytes();
}

void attend(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
            const Tensor& blocks, const Config& config, const Tensor& out, Workspace workspace,
            const Options& options) {
  PackedCall("topk.attend", context, q, k, v, config, options, kAttend)
      .attend(blocks, out, workspace);
}

size_t attention_workspace_bytes(const Tensor& q, const Tensor& k, const Config& config,
                                 const Options& options) {
  return PackedCall("topk.attention", {q.device}, q, k, k, config, options, kBoth)
      .workspace_bytes();
}

void attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
               const Config& config, const Tensor& out, Workspace workspace,
               const Options& options) {
  PackedCall("topk.attention", context, q, k, v, config, options, kBoth).attention(out, workspace);
}

}  // namespace skiptile::topk
