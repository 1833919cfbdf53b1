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
    select_plan = SelectPlan(problem, device);
    cut(scores, select_plan.chunk_items * select_plan.item_floats);
  }
  if (steps.attend) {
    attend_plan = AttendPlan(problem, device);
    cut(partials, static_cast<int64_t>(attend_plan.bytes / sizeof(float)));
    if (device.is_cuda()) cut(saw_nan, 1);
  }
  if (steps.select && steps.attend) {
    blocks = cut_tensor(DType::kInt32, {shape.kv_heads, problem.rows, config.topk});
    cut(segments, count);
    cut(next_job, engine::kEngineBytes / sizeof(int));
  }
  bytes = cut.bytes();
}

void bind_rule(const Checker& check, const Config& config, Steps steps, Problem& problem) {
  check.require(config.indexer == Indexer::kNone,
                "config has an indexer, so the blocks must come from select_indexed");
  if (config.coarse > 1) require_cpu(check, "a config with coarse above 1");
  if (!steps.attend || config.dense_len == 0) return;
  require_cpu(check, "a config with a dense_len");
  problem.dense_len = static_cast<int>(config.dense_len);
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
    params.first_compressed(index, params.sequences[index].k_length);
  }
}

Tensor check_lists(const Checker& check, const Problem& problem, const Tensor& blocks) {
  check.tensor({"blocks", blocks}, 3);
  check.dtype({"blocks", blocks}, kIndexTypes);
  const bool is_shared = blocks.size(0) == 1;
  check.shaped({"blocks", blocks},
               {is_shared ? 1 : problem.shape.kv_heads, problem.rows, blocks.size(2)});
  check.in_range("the number of blocks in a list", blocks.size(2), 0,
                 blocks.device.is_cuda() ? kMaxListed : kMaxCpuListed);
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
  return params;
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

}  // namespace skiptile::topk
