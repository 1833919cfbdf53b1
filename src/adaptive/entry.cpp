#include "adaptive/entry.h"

#include <algorithm>

#include "core/backend.h"

namespace skiptile::adaptive {
namespace {

size_t lay_out(Entry& entry, void* memory) {
  Cutter cut(memory);
  const Shape& shape = entry.shape;
  const int64_t heads = shape.heads;
  const int64_t kv_heads = shape.kv_heads;
  const int64_t blocks = ceil_div(shape.keys, kBlockKeys);
  cut(entry.real_keys, shape.keys);
  cut(entry.ranks, heads * entry.tiles().count() * blocks);
  cut(entry.histogram, kHistogramBins);
  cut(entry.probes, heads * kReportProbes);
  if (entry.causal) {
    cut(entry.shown, blocks);
    cut(entry.logs, entry.slabs().size * Slab::logs_per_tile(shape));
    return cut.bytes();
  }
  const int64_t placed =
      kv_heads * (shape.keys + ceil_div(shape.keys, kRunKeys)) * size_of(entry.dtype);
  cut(entry.moments, (heads + kv_heads) * (shape.head_dim + 1) * shape.head_dim);
  cut(entry.queries, heads * shape.queries);
  cut(entry.keys, kv_heads * shape.keys);
  cut(entry.placed_k, placed * shape.head_dim);
  cut(entry.placed_v, placed * shape.value_dim);
  cut(entry.spreads, kv_heads * blocks);
  return cut.bytes();
}

void find_real_keys(Entry& entry, int length) {
  if (entry.causal) std::fill_n(entry.shown, ceil_div(length, kBlockKeys), 0);
  for (int key = 0; key < length; ++key) {
    if (entry.mask.present() && entry.mask(key) == 0) continue;
    entry.real_keys[entry.real_count++] = key;
    entry.visible_pairs += 1.0 * entry.shape.heads * entry.queries_seeing(key, length);
    if (entry.causal) entry.shown[key / kBlockKeys] |= 1ULL << key % kBlockKeys;
  }
  entry.sight = entry.causal ? Sight{length, length - entry.shape.queries, entry.shown}
                             : Sight{entry.real_count, attention::kUnbounded, nullptr};
}

void show(const Entry& entry, const ChoiceView& choice) {
  const Shape& shape = entry.shape;
  for (int head = 0; head < shape.kv_heads && !entry.causal; ++head) {
    for (int key = 0; key < entry.real_count; ++key) {
      choice.key(head, key) = entry.keys_of(head)[key].index;
    }
  }
  for (int head = 0; head < shape.heads; ++head) {
    for (int row = 0; row < shape.queries && !entry.causal; ++row) {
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

size_t cpu_workspace_bytes(const Request& request) {
  Entry entry{request.task};
  return greater(lay_out(entry, nullptr), attention::workspace_bytes(request.q, request.k));
}

void attend_on_cpu(const Context& context, const Request& request, Totals& totals) {
  Outcome outcome;
  Entry entry{request.task};
  entry.outcome = &outcome;
  lay_out(entry, request.workspace.data);
  const int length = entry.length();
  find_real_keys(entry, length);
  if (entry.real_count >= entry.least_keys) run_on_cpu(entry);
  if (outcome.threshold == 0) {
    attention::dense(context, request.q, request.k, request.v, request.out, request.workspace,
                     request.dense_with(&length));
  } else if (request.choice) {
    show(entry, ChoiceView(*request.choice));
  }
  if (entry.reported_density == nullptr) return;
  totals.computed_pairs += outcome.density * entry.visible_pairs;
  totals.visible_pairs += entry.visible_pairs;
  totals.errors += outcome.errors;
  *entry.reported_density = totals.density();
  *entry.reported_error = static_cast<float>(totals.errors.relative());
}

}  // namespace skiptile::adaptive
