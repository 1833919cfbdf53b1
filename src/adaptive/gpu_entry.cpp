#include "adaptive/gpu_entry.h"

namespace skiptile::adaptive {

Tensor probe_tensor(const Tensor& like, void* data) {
  const int64_t heads = like.size(2);
  const int64_t channels = like.size(3);
  return Tensor::strided(data, like.dtype,
                         {1, report_probes(static_cast<int>(like.size(1))), heads, channels},
                         {0, heads * channels, channels, 1}, like.device);
}

GpuWorkspace lay_out(GpuEntry& entry, const Tensor& q, const Tensor& k, bool probes, void* memory) {
  const Shape& shape = entry.shape;
  const int64_t heads = shape.heads;
  const int64_t kv_heads = shape.kv_heads;
  const int64_t sides = entry.sorted_sides();
  const int64_t tokens = entry.first_token(entry.sorted_sides());
  const int64_t probe_rows = heads * report_probes(shape.queries);
  Cutter cut(memory);
  cut(entry.decisions, 1);
  cut(entry.probe_tokens, probe_rows);
  cut(entry.probe_q, probe_rows * shape.head_dim);
  cut(entry.probe_out, probe_rows * shape.value_dim);
  cut(entry.error_parts, heads * kProbes / kPartProbes * kLevels);

  Cutter cut_for_exact = cut;
  char* for_exact = nullptr;
  const size_t exact_bytes = greater(attention::workspace_bytes(q, k),
                                     attention::workspace_bytes(probe_tensor(q, nullptr), k));
  cut_for_exact(for_exact, static_cast<int64_t>(exact_bytes));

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
  cut(entry.ranks, entry.list_count() * entry.padded_blocks());
  cut(entry.lists, entry.list_count() * entry.list_words());
  if (probes) cut(entry.probe_sums, heads * kProbes * entry.probe_splits());
  return {greater(cut.bytes(), cut_for_exact.bytes()), {for_exact, exact_bytes}};
}

size_t gpu_workspace_bytes(const Shape& shape, const Tensor& q, const Tensor& k, bool probes) {
  GpuEntry entry{};
  entry.shape = shape;
  return lay_out(entry, q, k, probes, nullptr).bytes;
}

}  // namespace skiptile::adaptive
