#include "adaptive/entry.h"

#include <algorithm>

#include "adaptive/attend/rounding.h"
#include "core/backend.h"

namespace skiptile::adaptive {
namespace {

void cut_for_steps(Entry& entry, Cutter& cut) {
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
    return;
  }
  const int64_t placed =
      kv_heads * (shape.keys + ceil_div(shape.keys, kRunKeys)) * size_of(entry.dtype);
  cut(entry.moments, (heads + kv_heads) * (shape.head_dim + 1) * shape.head_dim);
  cut(entry.queries, heads * shape.queries);
  cut(entry.keys, kv_heads * shape.keys);
  cut(entry.placed_k, placed * shape.head_dim);
  cut(entry.placed_v, placed * shape.value_dim);
  cut(entry.spreads, kv_heads * blocks);
}

struct Layout {
  size_t bytes;
  Workspace for_dense;  // which overlaps what the steps keep
};

Layout lay_out(Entry& entry, const Request& request, void* memory) {
  Cutter cut(memory);
  if (entry.takes_near_keys_apart())
    cut(entry.near_lse, int64_t{entry.shape.heads} * entry.shape.queries);
  Cutter cut_for_dense = cut;
  char* for_dense = nullptr;
  const size_t dense_bytes = request.dense_workspace_bytes();
  cut_for_dense(for_dense, static_cast<int64_t>(dense_bytes));
  cut_for_steps(entry, cut);
  if (entry.quantises) {
    Shape placed = entry.shape;
    if (!entry.causal) placed.keys += ceil_div(placed.keys, kRunKeys);
    entry.quantised = attention::cut_quantised_keys(cut, request.q.device, placed);
  }
  return {greater(cut.bytes(), cut_for_dense.bytes()), {for_dense, dense_bytes}};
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
  return lay_out(entry, request, nullptr).bytes;
}

void attend_on_cpu(const Context& context, const Request& request, Totals& totals) {
  Outcome outcome;
  Entry entry{request.task};
  entry.outcome = &outcome;
  const Workspace for_dense = lay_out(entry, request, request.workspace.data).for_dense;
  const int length = entry.length();
  if (entry.quantises && (entry.tolerance > 0 || entry.reported_error != nullptr)) {
    measure_rounding(context, request, request.dense_with(&length), for_dense, &entry.rounding);
  }
  if (entry.takes_near_keys_apart()) {
    attend_to_near_keys(context, request, request.dense_with(&length), for_dense, entry.near_lse);
  }
  find_real_keys(entry, length);
  const bool chooses = entry.real_count >= entry.least_keys;
  const bool keeps_16_bits = needs_16_bits(entry, entry.rounding, chooses);
  if (chooses && !keeps_16_bits) run_on_cpu(entry);
  if (outcome.threshold == 0) {
    const Precision precision =
        entry.quantises && !keeps_16_bits ? Precision::kInt8 : Precision::kDefault;
    attention::dense(context, request.q, request.k, request.v, request.out, for_dense,
                     request.dense_with(&length, precision));
    if (!keeps_16_bits) totals.add_rounding(entry.rounding, entry.visible_pairs);
  } else if (request.choice) {
    show(entry, ChoiceView(*request.choice));
  }
  if (entry.reported_density == nullptr) return;
  totals.computed_pairs += outcome.density * entry.visible_pairs;
  totals.visible_pairs += entry.visible_pairs;
  totals.errors += outcome.errors;
  *entry.reported_density = totals.density();
  *entry.reported_error = totals.error();
}

}  // namespace skiptile::adaptive
