#include "adaptive/gpu_entry.h"

namespace skiptile::adaptive {

Tensor probe_tensor(const Tensor& like, void* data) {
  const int64_t heads = like.size(2);
  const int64_t channels = like.size(3);
  return Tensor::strided(data, like.dtype,
                         {1, report_probes(static_cast<int>(like.size(1))), heads, channels},
                         {0, heads * channels, channels, 1}, like.device);
}

namespace {

void cut_for_regrouping(GpuEntry& entry, Cutter& cut) {
  const Shape& shape = entry.shape;
  const int64_t kv_heads = shape.kv_heads;
  const int64_t sides = entry.sorted_sides();
  const int64_t tokens = entry.first_token(entry.sorted_sides());
  cut(entry.means, (sides + kv_heads) * kMaxHeadDim);
  cut(entry.covariances, sides * shape.head_dim * shape.head_dim);
  cut(entry.projections, sides);
  cut(entry.features, tokens);
  cut(entry.order, tokens);
  cut(entry.spare_order, tokens);
  cut(entry.bins, tokens);
  cut(entry.placed_k, kv_heads * entry.placed_rows() * shape.head_dim);
  cut(entry.placed_v, kv_heads * entry.placed_rows() * shape.value_dim);
  cut(entry.spreads, kv_heads * entry.padded_blocks());
}

void cut_for_mask(GpuEntry& entry, Cutter& cut) {
  entry.causal ? cut(entry.shown, entry.padded_blocks()) : cut(entry.real_keys, entry.shape.keys);
  if (entry.mask.present()) return;
  entry.shown = nullptr;
  entry.real_keys = nullptr;
}

}  // namespace

GpuWorkspace lay_out(GpuEntry& entry, const Request& request, void* memory) {
  const Shape& shape = entry.shape;
  const int64_t heads = shape.heads;
  const int64_t probe_rows = entry.causal ? 0 : heads * report_probes(shape.queries);
  Cutter cut(memory);
  cut(entry.decisions, 1);
  cut_for_mask(entry, cut);
  cut(entry.probe_tokens, probe_rows);
  cut(entry.probe_q, probe_rows * shape.head_dim);
  cut(entry.probe_out, probe_rows * shape.value_dim);
  cut(entry.error_parts, heads * kProbes / kPartProbes * kLevels);
  if (entry.takes_near_keys_apart()) cut(entry.near_lse, heads * shape.queries);

  Cutter cut_for_dense = cut;
  char* for_dense = nullptr;
  const size_t dense_bytes =
      greater(request.dense_workspace_bytes(),
              attention::workspace_bytes(probe_tensor(request.q, nullptr), request.k));
  cut_for_dense(for_dense, static_cast<int64_t>(dense_bytes));

  if (entry.causal) {
    cut(entry.logs, entry.slabs().size * Slab::logs_per_tile(shape));
  } else {
    cut_for_regrouping(entry, cut);
  }
  cut(entry.ranks, entry.list_count() * entry.padded_blocks());
  cut(entry.lists, entry.list_count() * entry.list_words());
  if (entry.causal || entry.tolerance > 0)
    cut(entry.probe_sums, heads * kProbes * entry.probe_splits());
  if (entry.quantises) {
    Shape placed = shape;
    if (!entry.causal) placed.keys = round_up(entry.placed_rows(), kBlockKeys);
    entry.quantised = attention::cut_quantised_keys(cut, request.q.device, placed);
  }
  return {greater(cut.bytes(), cut_for_dense.bytes()), {for_dense, dense_bytes}};
}

size_t gpu_workspace_bytes(const Request& request) {
  GpuEntry entry{request.task};
  return lay_out(entry, request, nullptr).bytes;
}

}  // namespace skiptile::adaptive
