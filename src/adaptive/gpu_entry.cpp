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
  cut(entry.real_keys, shape.keys);
  if (!entry.mask.present()) entry.real_keys = nullptr;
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

void cut_for_samples(GpuEntry& entry, Cutter& cut) {
  cut(entry.shown, entry.padded_blocks());
  if (!entry.mask.present()) entry.shown = nullptr;
  cut(entry.logs, entry.slabs().size * Slab::logs_per_tile(entry.shape));
}

}  // namespace

GpuWorkspace lay_out(GpuEntry& entry, const Request& request, void* memory) {
  const Shape& shape = entry.shape;
  const int64_t heads = shape.heads;
  const int64_t probe_rows = entry.causal ? 0 : heads * report_probes(shape.queries);
  Cutter cut(memory);
  cut(entry.decisions, 1);
  cut(entry.probe_tokens, probe_rows);
  cut(entry.probe_q, probe_rows * shape.head_dim);
  cut(entry.probe_out, probe_rows * shape.value_dim);
  cut(entry.error_parts, heads * kProbes / kPartProbes * kLevels);

  Cutter cut_for_exact = cut;
  char* for_exact = nullptr;
  const size_t exact_bytes =
      greater(attention::workspace_bytes(request.q, request.k),
              attention::workspace_bytes(probe_tensor(request.q, nullptr), request.k));
  cut_for_exact(for_exact, static_cast<int64_t>(exact_bytes));

  entry.causal ? cut_for_samples(entry, cut) : cut_for_regrouping(entry, cut);
  cut(entry.ranks, entry.list_count() * entry.padded_blocks());
  cut(entry.lists, entry.list_count() * entry.list_words());
  if (entry.causal || entry.tolerance > 0)
    cut(entry.probe_sums, heads * kProbes * entry.probe_splits());
  return {greater(cut.bytes(), cut_for_exact.bytes()), {for_exact, exact_bytes}};
}

size_t gpu_workspace_bytes(const Request& request) {
  GpuEntry entry{request.task};
  return lay_out(entry, request, nullptr).bytes;
}

}  // namespace skiptile::adaptive
