// The public calls, as sequences of the kernels in compress.h, select.h and attend.h.
#include "attention/forward/forward.h"
#include "core/backend.h"
#include "topk/attend/attend.h"
#include "topk/compress/compress.h"
#include "topk/select/select.h"

namespace skiptile::topk {
namespace {

// Hands out parts of a workspace. Without a base it only measures.
class Arena {
 public:
  explicit Arena(void* base = nullptr) : base_(static_cast<std::byte*>(base)) {}

  template <class T = void>
  T* take(size_t bytes) {
    void* part = base_ != nullptr ? base_ + used_ : nullptr;
    used_ += round_up(bytes, 256);
    return static_cast<T*>(part);
  }

  Tensor tensor(DType dtype, std::initializer_list<int64_t> shape, Device device) {
    Tensor part = Tensor::contiguous(nullptr, dtype, shape, device);
    part.data = take(part.elements() * size_of(dtype));
    return part;
  }

  size_t used() const { return used_; }

 private:
  std::byte* base_;
  size_t used_ = 0;
};

// What a call does, and so what it keeps in its workspace.
struct Steps {
  bool compress = false;
  bool select = false;
  bool attend = false;
};

struct Scratch {
  CompressedKeys compressed;
  SelectPlan select_plan;
  float* scores = nullptr;
  AttendPlan attend_plan;
  float* partials = nullptr;
  Tensor blocks;
  engine::Segment* segments = nullptr;
  int* next_job = nullptr;
  int* saw_nan = nullptr;
  size_t bytes = 0;

  Scratch(const Problem& problem, const Config& config, Steps steps, Device device,
          void* base = nullptr) {
    Arena arena(base);
    const engine::Shape& shape = problem.shape;
    const int count = problem.sequences.count();
    if (steps.compress) {
      const int64_t rows = compressed_rows(shape.keys, config);
      compressed = {arena.tensor(problem.dtype, {rows, shape.kv_heads, shape.head_dim}, device),
                    arena.tensor(DType::kInt32, {count + 1}, device)};
    }
    if (steps.select) {
      select_plan = SelectPlan(problem, device);
      scores = arena.take<float>(select_plan.bytes());
    }
    if (steps.attend) {
      attend_plan = AttendPlan(problem, device);
      partials = arena.take<float>(attend_plan.bytes);
      if (device.is_cuda()) saw_nan = arena.take<int>(sizeof(int));
    }
    if (steps.select && steps.attend) {
      blocks = arena.tensor(DType::kInt32, {shape.kv_heads, problem.rows, config.topk}, device);
      segments = arena.take<engine::Segment>(count * sizeof(engine::Segment));
      next_job = arena.take<int>(engine::kEngineBytes);
    }
    bytes = arena.used();
  }
};

Outputs check_outputs(const Checker& check, const Tensor& q, const Tensor& out,
                      const std::optional<Tensor>& lse) {
  check.shaped({"out", out}, shape_of(q));
  check.same_dtype({"out", out}, {"q", q});
  check.shaped({"lse", lse}, shape_of(q.transposed(-3, -2)).first(q.rank - 1));
  check.dtype({"lse", lse}, kFloat32Only);
  const auto batched = [&](const Tensor& x) { return Heads(q.rank == 3 ? x.unsqueezed(0) : x); };
  return {batched(out), lse ? batched(lse->transposed(-2, -1).unsqueezed(-1)) : Heads()};
}

SelectParams select_params(const Problem& problem, const Scratch& scratch, const Tensor& blocks,
                           const Tensor& compressed) {
  return {problem, scratch.select_plan, scratch.scores, BlockLists(blocks), Heads(compressed)};
}

AttendParams attend_params(const Checker& check, const Problem& problem, const Outputs& outputs,
                           const Scratch& scratch, const Tensor& blocks) {
  const int keys = problem.paged ? problem.longest_k : problem.sequences.longest_k();
  return {
      problem,
      outputs,
      scratch.attend_plan,
      BlockLists(blocks),
      ceil_div(keys, problem.rules.block.value()),
      check.fault("blocks holds {} for kv head {} and row {}, but must hold -1 or one of the {} "
                  "blocks of max_seqlen_k"),
      scratch.partials};
}

// A token that is alone in its sequence shares no product, and the CPU keeps tokens apart itself.
void keep_nan_from_neighbours(const Context& context, const AttendParams& params) {
  if (!context.device.is_cuda() || params.longest_q <= 1) return;
#if SKIPTILE_WITH_CUDA
  const gpu::DeviceGuard guard(context.device);
  repair_rows(context, params);
#endif
}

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
    if (steps.select && options.compressed) check_compressed(*options.compressed);
  }

  size_t workspace_bytes() const { return Scratch(problem_, config_, steps_, q_.device).bytes; }

  void select(const Tensor& blocks, Workspace workspace) {
    constexpr DType kBlockTypes[] = {DType::kInt32};
    check_.shaped({"out", blocks}, {k_.size(1), problem_.rows, config_.topk});
    check_.dtype({"out", blocks}, kBlockTypes);
    const Scratch scratch = claim(workspace, blocks, std::nullopt, std::nullopt);
    const SelectParams selection = checked_selection(scratch, blocks);
    if (problem_.rows == 0) return;
    run(context(), PrepareParams{problem_, {}, BlockLists(blocks)});
    choose(scratch, selection);
  }

  void attend(const Tensor& blocks, const Tensor& out, Workspace workspace) {
    check_.tensor({"blocks", blocks}, 3);
    check_.dtype({"blocks", blocks}, kIndexTypes);
    check_.shaped({"blocks", blocks}, {k_.size(1), problem_.rows, blocks.size(2)});
    check_.in_range("the number of blocks in a list", blocks.size(2), 0, kMaxListed);
    Outputs outputs = check_outputs(check_, q_, out, options_.lse);
    const Scratch scratch = claim(workspace, out, options_.lse, blocks);
    outputs.saw_nan = scratch.saw_nan;
    if (problem_.rows == 0) return;
    const AttendParams params = attend_params(check_, problem_, outputs, scratch, blocks);
    if (!context().device.is_cuda()) check_blocks(params);
    run(context(), PrepareParams{problem_, outputs});
    run(context(), params);
    keep_nan_from_neighbours(context(), params);
  }

  void attention(const Tensor& out, Workspace workspace) {
    Outputs outputs = check_outputs(check_, q_, out, options_.lse);
    const Scratch scratch = claim(workspace, out, options_.lse, std::nullopt);
    outputs.saw_nan = scratch.saw_nan;
    const int dense_queries = count_dense_queries();
    if (dense_queries > 0) problem_.first_position = static_cast<int>(problem_.rules.dense_end());
    const SelectParams selection = checked_selection(scratch, scratch.blocks);
    if (problem_.rows == 0) return;
    run(context(), PrepareParams{problem_, outputs, {}, scratch.segments});
    if (dense_queries > 0) attend_densely(outputs, scratch, dense_queries);
    const AttendParams params = attend_params(check_, problem_, outputs, scratch, scratch.blocks);
    if (dense_queries == 0 || problem_.longest_k > problem_.first_position) {
      choose(scratch, selection);
      run(context(), params);
    }
    keep_nan_from_neighbours(context(), params);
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
                     {"compressed", given.keys},
                     {"compressed", given.offsets},
                     {"cu_seqlens_q", options_.sequences.cu_seqlens_q},
                     {"cu_seqlens_k", options_.sequences.cu_seqlens_k}});
    return {problem_, config_, steps_, q_.device, workspace.data};
  }

  SelectParams checked_selection(const Scratch& scratch, const Tensor& blocks) const {
    const auto [keys, offsets] = options_.compressed.value_or(scratch.compressed);
    SelectParams params = select_params(problem_, scratch, blocks, keys.unsqueezed(0));
    params.offsets = IndexView(offsets);
    params.compressed_rows = keys.size(0);
    params.bad_offsets = check_.fault(
        "the offsets of compressed give a sequence rows {} to {}, but it needs {} of the {} rows");
    const bool on_host = options_.compressed && !context().device.is_cuda();
    for (int index = 0; on_host && index < problem_.sequences.count(); ++index) {
      params.first_compressed(index, problem_.sequences[index].k_length);
    }
    return params;
  }

  void choose(const Scratch& scratch, const SelectParams& selection) const {
    if (steps_.compress) {
      run(context(), compress_params(k_, config_, scratch.compressed, problem_.sequences));
    }
    run(context(), selection);
  }

  void check_blocks(const AttendParams& params) const {
    for (int row = 0; row < problem_.rows; ++row) {
      if (!problem_.sequences.around(row).holds(row)) continue;
      for (int kv_head = 0; kv_head < problem_.shape.kv_heads; ++kv_head) {
        for (int at = 0; at < params.lists.count; ++at) {
          params.accept(params.lists.entries(kv_head, row, at), kv_head, row);
        }
      }
    }
  }

  // A bound on the queries of one sequence that go to the dense engine; 0 if none do. The engine
  // spends a work item on every tile of that bound, and has no use for a decode step's few queries.
  int count_dense_queries() const {
    const bool lengths_known = !options_.sequences.cu_seqlens_q && !options_.sequences.cu_seqlens_k;
    const int64_t skipped = lengths_known ? problem_.shape.keys - problem_.rows : 0;
    const auto queries = lesser<int64_t>(problem_.rules.dense_end() - skipped, problem_.longest_q);
    const int64_t works = ceil_div(queries, 64) * problem_.sequences.count() * problem_.shape.heads;
    return queries >= 64 && works <= 1 << 24 ? static_cast<int>(queries) : 0;
  }

  void attend_densely(const Outputs& outputs, const Scratch& scratch, int longest) const {
    engine::EngineCall params{{static_cast<const engine::Inputs&>(problem_),
                               outputs.out,
                               static_cast<float*>(outputs.lse.data),
                               {0, outputs.lse.head_stride, outputs.lse.token_stride}}};
    params.mask.sequences = {.count = problem_.sequences.count(),
                             .longest_queries = longest,
                             .longest_keys = static_cast<int>(
                                 lesser<int64_t>(problem_.rules.dense_end(), problem_.shape.keys)),
                             .packed = true,
                             .reach = {-engine::kUnbounded, 1},
                             .segments = scratch.segments,
                             .kv_heads_together = problem_.shape.kv_heads};
    params.next_job = scratch.next_job;
    params.saw_nan = outputs.saw_nan;
    if (problem_.sequences.count() > 0) run(context(), params);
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

constexpr Steps kSelect{.select = true};
constexpr Steps kAttend{.attend = true};
constexpr Steps kBoth{.select = true, .attend = true};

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

size_t decode_workspace_bytes(const Tensor& q, const PagedCache& cache, const Tensor& page_table,
                              const Tensor& lengths, const Config& config) {
  const Context context{q.device};
  const Problem problem =
      paged_problem({"topk.decode", context}, q, cache, page_table, lengths, config, std::nullopt);
  return Scratch(problem, config, kBoth, q.device).bytes;
}

void decode(const Context& context, const Tensor& q, const PagedCache& cache,
            const Tensor& page_table, const Tensor& lengths, const Config& config,
            const Tensor& out, Workspace workspace, const DecodeOptions& options) {
  const Checker check("topk.decode", context);
  const Problem problem =
      paged_problem(check, q, cache, page_table, lengths, config, options.scale);
  const Outputs outputs = check_outputs(check, q, out, options.lse);
  const Tensor bytes = check.workspace(workspace, Scratch(problem, config, kBoth, q.device).bytes);
  check.disjoint({{"out", out}, {"lse", options.lse}, {"workspace", bytes}},
                 {{"q", q},
                  {"cache.k", cache.k},
                  {"cache.v", cache.v},
                  {"cache.compressed", cache.compressed},
                  {"page_table", page_table},
                  {"lengths", lengths}});
  if (problem.rows == 0) return;
  const Scratch scratch(problem, config, kBoth, q.device, workspace.data);
  run(context, select_params(problem, scratch, scratch.blocks, cache.compressed));
  const AttendParams params = attend_params(check, problem, outputs, scratch, scratch.blocks);
  run(context, params);
  keep_nan_from_neighbours(context, params);
}

}  // namespace skiptile::topk
