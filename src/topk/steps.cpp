#include "topk/steps.h"

#include "core/backend.h"
#include "core/cutter.h"

namespace skiptile::topk {

Scratch::Scratch(const Problem& problem, const Config& config, Steps steps, Device device,
                 void* base) {
  Cutter cut(base);
  const auto cut_tensor = [&](DType dtype, std::initializer_list<int64_t> shape) {
    Tensor part = Tensor::contiguous(nullptr, dtype, shape, device);
    std::byte* data = nullptr;
    cut(data, part.elements() * size_of(dtype));
    part.data = data;
    return part;
  };
  const engine::Shape& shape = problem.shape;
  const int count = problem.sequences.count();
  if (steps.select) {
    const int64_t rows = steps.compress ? compressed_rows(shape.keys, config) : 0;
    compressed = {cut_tensor(problem.dtype, {rows, shape.kv_heads, shape.head_dim}),
                  cut_tensor(DType::kInt32, {count + 1})};
    select_plan = SelectPlan(problem, device, static_cast<int>(config.coarse));
    cut(scores, select_plan.chunk_items * select_plan.item_floats);
    coarse_keys =
        cut_tensor(problem.dtype, {1, select_plan.coarse_rows, shape.kv_heads, shape.head_dim});
  }
  if (steps.attend) {
    size_t partial_bytes = AttendPlan(problem, device).bytes;
    if (steps.branches) {
      for (const Branch branch : {Branch::kCompressed, Branch::kWindow}) {
        partial_bytes = greater(partial_bytes, AttendPlan(problem, device, branch).bytes);
      }
      if (device.is_cuda() && !problem.paged) cut(sums, int64_t{shape.heads} * problem.rows);
    }
    cut(partials, static_cast<int64_t>(partial_bytes / sizeof(float)));
    if (device.is_cuda()) {
      cut(next_job, engine::kEngineBytes / sizeof(int));
      cut(saw_nan, 1);
    }
    if (device.is_cuda() && problem.paged && !steps.select) {
      cut(bad_pages, int64_t{problem.paging.batch} * kPageParts);
    }
  }
  if (steps.select && steps.attend) {
    blocks = cut_tensor(DType::kInt32, {shape.kv_heads, problem.rows, config.topk});
    cut(segments, count);
  }
  bytes = cut.bytes();
}

void bind_rule(const Checker& check, const Config& config, Steps steps, Problem& problem) {
  check.require(config.indexer == Indexer::kNone,
                "config has an indexer, so the blocks must come from select_indexed");
  if (steps.attend) problem.dense_len = static_cast<int>(config.dense_len);
}

Outputs check_outputs(const Checker& check, const Tensor& q, const Tensor& out,
                      const std::optional<Tensor>& lse) {
  check.shaped({"out", out}, shape_of(q));
  check.same_dtype({"out", out}, {"q", q});
  check.shaped({"lse", lse}, shape_of(q.transposed(-3, -2)).first(q.rank - 1));
  check.dtype({"lse", lse}, kFloat32Only);
  const auto batched = [&](const Tensor& x) { return Heads(q.rank == 3 ? x.unsqueezed(0) : x); };
  return {batched(out), lse ? batched(lse->transposed(-2, -1).unsqueezed(-1)) : Heads()};
}

void check_chosen(const Checker& check, const Tensor& blocks,
                  std::initializer_list<int64_t> shape) {
  constexpr DType kBlockTypes[] = {DType::kInt32};
  check.shaped({"out", blocks}, shape);
  check.dtype({"out", blocks}, kBlockTypes);
}

void check_offsets(const Checker& check, const SelectParams& params) {
  if (check.context().device.is_cuda()) return;
  for (int index = 0; index < params.sequences.count(); ++index) {
    params.first_compressed(params.keys_of(index));
  }
}

Tensor check_lists(const Checker& check, const Problem& problem, const Tensor& blocks) {
  check.tensor({"blocks", blocks}, 3);
  check.dtype({"blocks", blocks}, kIndexTypes);
  const bool is_shared = blocks.size(0) == 1;
  check.shaped({"blocks", blocks},
               {is_shared ? 1 : problem.shape.kv_heads, problem.rows, blocks.size(2)});
  check.in_range("the number of blocks in a list", blocks.size(2), 0, kMaxListed);
  Tensor lists = blocks;
  if (is_shared) lists.strides[0] = 0;
  return lists;
}

void check_entries(const Checker& check, const AttendParams& params) {
  if (check.context().device.is_cuda()) return;
  for (int slot = 0; slot < params.slots(1); ++slot) {
    const QueryTile tile = params.tile(slot, 1);
    if (tile.rows == 0 || tile.first_position < 0) continue;
    for (int kv_head = 0; kv_head < params.shape.kv_heads; ++kv_head) {
      for (int at = 0; at < params.lists.count; ++at) {
        params.accept(params.lists.entries(kv_head, tile.first_row, at), kv_head, tile.first_row);
      }
    }
  }
}

SelectParams select_params(const Problem& problem, const Config& config, const Scratch& scratch,
                           const Tensor& blocks, const Tensor& compressed) {
  SelectParams params{problem, scratch.select_plan, scratch.scores, BlockLists(blocks),
                      Heads(compressed)};
  params.compressed_rows = compressed.size(1);
  params.coarse = static_cast<int>(config.coarse);
  params.coarse_rules = BlockRules(
      {.kernel = config.kernel * config.coarse, .stride = config.stride * config.coarse});
  params.coarse_keys = Heads(scratch.coarse_keys);
  return params;
}

AttendParams attend_params(const Checker& check, const Problem& problem, const Outputs& outputs,
                           const Scratch& scratch, const Tensor& blocks) {
  const int keys = problem.paged ? problem.longest_k : problem.sequences.longest_k();
  return {
      problem,
      outputs,
      AttendPlan(problem, check.context().device),
      BlockLists(blocks),
      ceil_div(keys, problem.rules.block.value()),
      check.fault("blocks holds {} for kv head {} and row {}, but must hold -1 or one of the {} "
                  "blocks of max_seqlen_k"),
      scratch.partials,
      scratch.bad_pages,
      scratch.next_job};
}

// The engine spends a work item on every tile of the bound, and has no use for a decode step's few
// queries.
int count_engine_queries(const Problem& problem, int64_t end) {
  const int64_t skipped = problem.host_knows_lengths ? problem.shape.keys - problem.rows : 0;
  const auto queries = lesser<int64_t>(end - skipped, problem.longest_q);
  const int64_t works = ceil_div(queries, 64) * problem.sequences.count() * problem.shape.heads;
  return queries >= 64 && works <= 1 << 24 ? static_cast<int>(queries) : 0;
}

engine::EngineCall engine_call(const Problem& problem, const Outputs& outputs,
                               const Scratch& scratch, int64_t end) {
  engine::EngineCall call{{static_cast<const engine::Inputs&>(problem),
                           outputs.out,
                           static_cast<float*>(outputs.lse.data),
                           {0, outputs.lse.head_stride, outputs.lse.token_stride}}};
  call.mask.sequences = {.count = problem.sequences.count(),
                         .longest_queries = count_engine_queries(problem, end),
                         .longest_keys = static_cast<int>(lesser<int64_t>(end, problem.shape.keys)),
                         .packed = true,
                         .reach = {-engine::kUnbounded, 1},
                         .segments = scratch.segments,
                         .kv_heads_together = problem.shape.kv_heads};
  call.next_job = scratch.next_job;
  call.saw_nan = outputs.saw_nan;
  return call;
}

// It does not split a tile's keys, so with few queries most multiprocessors would idle.
bool is_worth_masking(const Context& context, const engine::EngineCall& call) {
  constexpr int64_t kLeastPairs = 16384;
  const engine::SequenceMask& sequences = call.mask.sequences;
  const auto queries =
      lesser<int64_t>(int64_t{sequences.count} * sequences.longest_queries, call.shape.queries);
  if (!context.device.is_cuda() || queries * call.shape.heads < kLeastPairs) return false;
#if SKIPTILE_WITH_CUDA
  const gpu::DeviceGuard guard(context.device);
  return can_mask(context, call);
#else
  return false;
#endif
}

void run_masked_pass(const Context& context, [[maybe_unused]] const MaskedParams& params) {
  const gpu::DeviceGuard guard(context.device);
#if SKIPTILE_WITH_CUDA
  launch_masked_pass(context, params);
#endif
}

// A token that is alone in its sequence shares no product, and the CPU keeps tokens apart itself.
void keep_nan_from_neighbours(const Context& context, std::span<const AttendParams> branches) {
  if (!context.device.is_cuda() || branches[0].longest_q <= 1) return;
#if SKIPTILE_WITH_CUDA
  const gpu::DeviceGuard guard(context.device);
  repair_rows(context, branches);
#endif
}

}  // namespace skiptile::topk
