#include "adaptive/steps.cuh"
#include "attention/call.h"
#include "cuda/block_scan.cuh"

namespace skiptile::adaptive {
namespace {

constexpr int kThreads = 1024;

// Counts and lists the real keys, and leaves the decisions and the report as for an exact call.
__global__ void __launch_bounds__(kThreads) begin_entry(const __grid_constant__ GpuEntry entry) {
  constexpr int kRun = 8;
  const int length = entry.lengths(entry.batch);
  int count = entry.mask.present() ? 0 : length;
  for (int first = 0; entry.mask.present() && first < length; first += kThreads * kRun) {
    const int own = first + threadIdx.x * kRun;
    uint32_t shown = 0;
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      if (own + at < length && *entry.mask.address(own + at) != 0) shown |= 1 << at;
    }
    const auto [through, total] = gpu::scan_block(count_bits(shown));
    for (int* to = entry.real_keys + count + through - count_bits(shown); shown != 0;
         shown &= shown - 1) {
      *to++ = own + __ffs(shown) - 1;
    }
    count += total;
  }
  Decisions& decisions = *entry.decisions;
  for (auto& histogram : decisions.histograms) {
    for (int bin = threadIdx.x; bin < kMostBins; bin += kThreads) histogram[bin] = 0;
  }
  if (threadIdx.x != 0) return;
  decisions.real_count = count >= entry.least_keys ? count : 0;
  decisions.threshold = decisions.digits = 0;
  decisions.next_job = 0;
  decisions.spent = 0;
  decisions.density = entry.density;
  if (entry.reported_density == nullptr) return;
  *entry.reported_density = 1;
  *entry.reported_error = 0;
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
  for (int row = threadIdx.x; row < side.count(); row += kThreads) {
    (side.is_queries() ? choice.query(side.head(), row) : choice.key(side.head(), row)) =
        order[row];
  }
  if (!side.is_queries()) return;
  for (int tile = 0; tile < entry.tiles().count(); ++tile) {
    for (int block = threadIdx.x; block * kBlockKeys < entry.real_count(); block += kThreads) {
      choice.takes(side.head(), tile, block) =
          entry.ranks_of(side.head(), tile)[block] >= entry.decisions->threshold;
    }
  }
}

void attend_tiles(const Context& context, const GpuEntry& entry) {
  attention::ListParams params{{entry}};
  params.k = entry.placed_keys();
  params.v = entry.placed_values();
  params.shape.keys = entry.placed_rows();
  params.out = entry.out;
  params.next_job = &entry.decisions->next_job;
  params.gate = {&entry.decisions->threshold};
  params.key_count = &entry.decisions->real_count;
  params.query_order = entry.order;
  params.lists = entry.lists;
  params.list_words = entry.list_words();
  params.list_queries = entry.tiles().size;
  params.first_summary = entry.first_summary();
  attention::attend_to_lists(context, params);
}

}  // namespace

void attend_on_gpu(const Context& context, const Request& request) {
  GpuEntry entry{request.task};
  const bool probes = entry.tolerance > 0;
  const Workspace for_exact =
      lay_out(entry, request.q, request.k, probes, request.workspace.data).for_exact;
  gpu::launch(context, begin_entry, {1, kThreads}, entry);
  find_moments(context, entry);
  find_features(context, entry);
  sort_into_groups(context, entry);
  place_and_summarise(context, entry);
  rank_blocks(context, entry);
  find_levels(context, entry);
  if (probes) find_density_for_tolerance(context, entry);
  list_blocks(context, entry);
  attend_tiles(context, entry);
  if (request.choice) {
    gpu::launch(context, show, {gpu::grid_size(entry.sorted_sides()), kThreads}, entry,
                ChoiceView(*request.choice));
  }
  if (entry.reported_error != nullptr) measure_error(context, entry, request, for_exact);
  if (probes || request.dense.key_lengths || request.dense.mask) {
    attention::dense_behind({&entry.decisions->threshold, true}, context, request.q, request.k,
                            request.v, request.out, for_exact, request.dense);
  }
}

void report_exact_on_gpu(const Context& context, const Report& report) {
  const auto count = static_cast<int>(report.density.size(0));
  if (count == 0) return;
  gpu::launch(context, fill_report, {gpu::grid_size(ceil_div(count, kThreads)), kThreads},
              static_cast<float*>(report.density.data), report.density.stride(0),
              static_cast<float*>(report.error.data), report.error.stride(0), count);
}

}  // namespace skiptile::adaptive
