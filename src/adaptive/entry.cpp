#include "adaptive/entry.h"

#include "core/backend.h"

namespace skiptile::adaptive {
namespace {

size_t lay_out(const Shape& shape, DType dtype, void* memory, Buffers& buffers) {
  Cutter cut(memory);
  const int64_t heads = shape.heads;
  const int64_t kv_heads = shape.kv_heads;
  const int64_t blocks = ceil_div(shape.keys, kBlockKeys);
  const int64_t placed = kv_heads * (shape.keys + ceil_div(shape.keys, kRunKeys)) * size_of(dtype);
  cut(buffers.real_keys, shape.keys);
  cut(buffers.moments, (heads + kv_heads) * (shape.head_dim + 1) * shape.head_dim);
  cut(buffers.queries, heads * shape.queries);
  cut(buffers.keys, kv_heads * shape.keys);
  cut(buffers.placed_k, placed * shape.head_dim);
  cut(buffers.placed_v, placed * shape.value_dim);
  cut(buffers.spreads, kv_heads * blocks);
  cut(buffers.ranks, heads * tiles_of(shape.queries).count() * blocks);
  cut(buffers.histogram, kHistogramBins);
  cut(buffers.probes, heads * kReportProbes);
  return cut.bytes();
}

void show(const Entry& entry, const ChoiceView& choice) {
  const Shape& shape = entry.shape;
  for (int head = 0; head < shape.kv_heads; ++head) {
    for (int key = 0; key < entry.real_count; ++key) {
      choice.key(head, key) = entry.keys_of(head)[key].index;
    }
  }
  for (int head = 0; head < shape.heads; ++head) {
    for (int row = 0; row < shape.queries; ++row) {
      choice.query(head, row) = entry.queries_of(head)[row].index;
    }
    for (int tile = 0; tile < entry.tiles().count(); ++tile) {
      for (int block = 0; block < entry.blocks().count(); ++block) {
        choice.takes(head, tile, block) =
            entry.ranks_of(head, tile)[block] >= entry.outcome->threshold;
      }
    }
  }
}

}  // namespace

size_t cpu_workspace_bytes(const Shape& shape, const Tensor& q, const Tensor& k) {
  Buffers unused{};
  return greater(lay_out(shape, q.dtype, nullptr, unused), attention::workspace_bytes(q, k));
}

void attend_on_cpu(const Context& context, const Request& request) {
  Outcome outcome;
  Entry entry{request.task};
  entry.outcome = &outcome;
  lay_out(entry.shape, entry.dtype, request.workspace.data, entry);
  for (int key = 0, length = entry.lengths(entry.batch); key < length; ++key) {
    if (!entry.mask.present() || entry.mask(key) != 0) entry.real_keys[entry.real_count++] = key;
  }
  if (entry.real_count >= entry.least_keys) run_on_cpu(entry);
  if (outcome.threshold == 0) {
    attention::dense(context, request.q, request.k, request.v, request.out, request.workspace,
                     request.dense);
  } else if (request.choice) {
    show(entry, ChoiceView(*request.choice));
  }
  if (entry.reported_density == nullptr) return;
  *entry.reported_density = outcome.density;
  *entry.reported_error = outcome.error;
}

}  // namespace skiptile::adaptive
