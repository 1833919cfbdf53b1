#include "adaptive/attend/rounding.h"
#include "adaptive/steps.cuh"
#include "attention/call.h"
#include "attention/quantize/quantize.h"
#include "cuda/block_scan.cuh"

namespace skiptile::adaptive {
namespace {

constexpr int kThreads = 1024;

struct RealKeys {
  int count = 0;
  int64_t pairs = 0;  // of one head
};

// Lists the keys that a mask shows, or under a causal mask notes their bits.
__device__ RealKeys read_mask(const GpuEntry& entry, int length) {
  constexpr int kRun = 8;
  RealKeys real;
  for (int first = 0; first < length; first += kThreads * kRun) {
    const int own = first + threadIdx.x * kRun;
    uint32_t shown = 0;
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      if (own + at >= length || *entry.mask.address(own + at) == 0) continue;
      shown |= 1 << at;
      real.pairs += entry.queries_seeing(own + at, length);
    }
    const auto [through, total] = gpu::scan_block(count_bits(shown));
    int index = real.count + through - count_bits(shown);
    real.count += total;
    if (index == 0 && shown != 0) entry.decisions->first_key = own + __ffs(shown) - 1;
    if (entry.causal) {
      if (own < round_up(length, kBlockKeys))
        reinterpret_cast<uint8_t*>(entry.shown)[own / kRun] = shown;
      continue;
    }
    for (; shown != 0; shown &= shown - 1) entry.real_keys[index++] = own + __ffs(shown) - 1;
  }
  real.pairs = gpu::scan_block(real.pairs).total;
  return real;
}

// Leaves the decisions as for an exact call.
__global__ void __launch_bounds__(kThreads) begin_entry(const __grid_constant__ GpuEntry entry) {
  Decisions& decisions = *entry.decisions;
  const Shape& shape = entry.shape;
  const int length = entry.length();
  const int64_t late_keys = entry.causal ? lesser(length, shape.queries) : 0;
  const int64_t pairs = (length - late_keys) * shape.queries + late_keys * (late_keys + 1) / 2;
  const RealKeys real = entry.mask.present() ? read_mask(entry, length) : RealKeys{length, pairs};
  for (auto& histogram : decisions.histograms) {
    for (int bin = threadIdx.x; bin < kMostBins; bin += kThreads) histogram[bin] = 0;
  }
  if (threadIdx.x != 0) return;
  if (entry.is_first_chunk) decisions.totals = {};
  decisions.sight = entry.causal ? Sight{length, length - shape.queries, entry.shown}
                                 : Sight{real.count, attention::kUnbounded, nullptr};
  if (real.count < entry.least_keys) decisions.sight.keys = 0;
  decisions.far_sight = decisions.sight;
  decisions.far_sight.shift -= attention::kNearKeys;
  decisions.length = length;
  if (!entry.mask.present()) decisions.first_key = 0;
  decisions.threshold = decisions.digits = decisions.settled = decisions.keeps_16_bits = 0;
  decisions.rounding = 0;
  decisions.next_job = 0;
  // What is always taken: a tile's best block and a short last one. Samples count their own.
  const int always = entry.causal ? 0 : kBlockKeys + real.count % kBlockKeys;
  decisions.spent = int64_t{always} * shape.heads * shape.queries;
  decisions.visible = real.pairs * shape.heads;
  decisions.density = entry.density;
}

__global__ void weigh_rounding(const __grid_constant__ GpuEntry entry) {
  Decisions& decisions = *entry.decisions;
  if (!needs_16_bits(entry, decisions.rounding, entry.key_count() != 0)) return;
  decisions.settled = decisions.keeps_16_bits = 1;
  decisions.sight.keys = 0;
}

__global__ void fill_report(float* densities, int64_t density_stride, float* errors,
                            int64_t error_stride, int count) {
  const int batch = blockIdx.x * kThreads + threadIdx.x;
  if (batch >= count) return;
  densities[batch * density_stride] = 1;
  errors[batch * error_stride] = 0;
}

// A block for each side.
__global__ void show(const __grid_constant__ GpuEntry entry, const ChoiceView choice) {
  const Side side(entry, blockIdx.x);
  const int* order = entry.order + entry.first_token(blockIdx.x);
  for (int row = threadIdx.x; row < side.count() && !entry.causal; row += kThreads) {
    (side.is_queries() ? choice.query(side.head(), row) : choice.key(side.head(), row)) =
        order[row];
  }
  if (!side.is_queries()) return;
  for (int tile = 0; tile < entry.tiles().count(); ++tile) {
    for (int block = threadIdx.x; block * kBlockKeys < entry.key_count(); block += kThreads) {
      choice.takes(side.head(), tile, block) =
          entry.ranks_of(side.head(), tile)[block] >= entry.decisions->threshold;
    }
  }
}

// What the engine's quantiser needs to read the real keys where they lie.
attention::EngineParams original_keys(const GpuEntry& entry) {
  attention::EngineParams params{{entry}};
  attention::SequenceMask& sequences = params.mask.sequences;
  sequences.key_lengths.values.data = &entry.decisions->length;
  sequences.key_lengths.limit = entry.shape.keys;
  if (entry.causal) sequences.part = attention::KeyPart::kFar;
  params.edits.mask = entry.key_mask();
  params.gate = {reinterpret_cast<const uint32_t*>(&entry.decisions->sight.keys)};
  params.quantised = entry.quantised;
  return params;
}

void attend_tiles(const Context& context, const GpuEntry& entry) {
  attention::ListParams params{{entry}};
  params.k = entry.placed_keys();
  params.v = entry.placed_values();
  if (!entry.causal) params.shape.keys = entry.placed_rows();
  params.out = entry.out;
  params.next_job = &entry.decisions->next_job;
  params.gate = {&entry.decisions->threshold};
  params.sight =
      entry.takes_near_keys_apart() ? &entry.decisions->far_sight : &entry.decisions->sight;
  params.quantised = entry.quantised;
  params.near_lse = entry.near_lse;
  params.query_order = entry.order;
  params.lists = entry.lists;
  params.list_words = entry.list_words();
  params.list_queries = entry.tiles().size;
  params.first_summary = entry.first_summary();
  attention::attend_to_lists(context, params);
}

void attend_sparsely(const Context& context, const GpuEntry& entry, const Request& request) {
  if (entry.causal) {
    rank_by_samples(context, entry);
  } else {
    find_moments(context, entry);
    find_features(context, entry);
    sort_into_groups(context, entry);
    if (entry.quantises) attention::measure_channels(context, original_keys(entry));
    place_and_summarise(context, entry);
    rank_blocks(context, entry);
  }
  find_levels(context, entry);
  if (entry.tolerance > 0) find_density_for_tolerance(context, entry);
  list_blocks(context, entry);
  if (entry.takes_near_keys_apart()) {
    attention::measure_channels(context, original_keys(entry));
    attention::quantise_blocks(context, original_keys(entry));
  }
  attend_tiles(context, entry);
  if (!request.choice) return;
  gpu::launch(context, show, {gpu::grid_size(entry.sorted_sides()), kThreads}, entry,
              ChoiceView(*request.choice));
}

}  // namespace

void attend_on_gpu(const Context& context, const Request& request) {
  GpuEntry entry{request.task};
  const Workspace for_dense = lay_out(entry, request, request.workspace.data).for_dense;
  entry.quantised.layout.float8 = gpu::use_hopper(context.device);
  Decisions* decisions = entry.decisions;
  const bool may_choose = entry.shape.keys >= entry.least_keys;
  const bool may_be_dense =
      entry.tolerance > 0 || request.dense.key_lengths || request.dense.mask || !may_choose;
  const bool reports = entry.reported_error != nullptr;
  const attention::DenseOptions exact = request.dense_with(&decisions->length);
  const auto attend_densely = [&](attention::Gate gate, bool in_8_bits) {
    attention::dense_behind(
        gate, context, request.q, request.k, request.v, request.out, for_dense,
        in_8_bits ? request.dense_with(&decisions->length, Precision::kInt8) : exact);
  };

  gpu::launch(context, begin_entry, {1, kThreads}, entry);
  if (entry.quantises && (entry.tolerance > 0 || (reports && (entry.causal || may_be_dense)))) {
    measure_rounding(context, request, exact, for_dense, &decisions->rounding);
    gpu::launch(context, weigh_rounding, {1, 1}, entry);
  }
  if (may_choose && entry.takes_near_keys_apart()) {
    attend_to_near_keys(context, request, exact, for_dense, entry.near_lse);
  }
  if (may_choose) attend_sparsely(context, entry, request);
  if (reports) add_to_report(context, entry, request, for_dense);
  if (may_be_dense) attend_densely({&decisions->settled, true}, entry.quantises);
  if (entry.quantises && entry.tolerance > 0) attend_densely({&decisions->keeps_16_bits}, false);
}

void report_exact_on_gpu(const Context& context, const Report& report) {
  const auto count = static_cast<int>(report.density.size(0));
  if (count == 0) return;
  gpu::launch(context, fill_report, {gpu::grid_size(ceil_div(count, kThreads)), kThreads},
              static_cast<float*>(report.density.data), report.density.stride(0),
              static_cast<float*>(report.error.data), report.error.stride(0), count);
}

}  // namespace skiptile::adaptive
