// Compares the output with exact attention, on sampled queries.
#include "adaptive/steps.cuh"
#include "attention/call.h"

namespace skiptile::adaptive {
namespace {

// A warp for each probe of each head.
constexpr int kThreads = kPartProbes * kWarpSize;

SKIPTILE_HD int64_t probe_rows(const Shape& shape) {
  return int64_t{shape.heads} * report_probes(shape.queries);
}
__device__ int64_t own_probe() {
  return int64_t{blockIdx.x} * kPartProbes + threadIdx.x / kWarpSize;
}

__global__ void __launch_bounds__(kThreads) gather_probes(const __grid_constant__ GpuEntry entry) {
  const Shape& shape = entry.shape;
  const int64_t probe = own_probe();
  if (entry.key_count() == 0 || probe >= probe_rows(shape)) return;
  const int head = probe % shape.heads;
  const int token =
      entry.order[entry.first_token(head) + report_row(shape.queries, head, probe / shape.heads)];
  if (lane_index() == 0) entry.probe_tokens[probe] = token;
  if (8 * lane_index() >= shape.head_dim) return;
  auto* to = reinterpret_cast<uint4*>(entry.probe_q + probe * shape.head_dim) + lane_index();
  Side(entry, head).with_reader([&](auto read) { *to = read(token, lane_index()); });
}

__global__ void __launch_bounds__(kThreads) compare_probes(const __grid_constant__ GpuEntry entry) {
  __shared__ ErrorSums probes[kPartProbes];
  if (entry.key_count() == 0) return;
  const Shape& shape = entry.shape;
  const Heads& out = entry.out;
  const int64_t probe = own_probe();
  double norm = 0;
  double error = 0;
  if (probe < probe_rows(shape)) {
    const int64_t row = out.offset(0, entry.probe_tokens[probe], probe % shape.heads);
    for (int at = lane_index(); at < shape.value_dim; at += kWarpSize) {
      const double exact = load_float(entry.probe_out, entry.dtype, probe * shape.value_dim + at);
      const double result = load_float(out.data, entry.dtype, row + at * out.channel_stride);
      norm += exact * exact;
      error += (result - exact) * (result - exact);
    }
  }
  norm = sum_lanes(norm);
  error = sum_lanes(error);
  if (lane_index() == 0) {
    probes[threadIdx.x / kWarpSize] = isfinite(norm) ? ErrorSums::of(norm, error) : ErrorSums{};
  }
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  const ErrorSums part = add_parts(probes, kPartProbes, 1);
  if (threadIdx.x == 0) entry.error_parts[blockIdx.x] = part;
}

__global__ void add_errors(const __grid_constant__ GpuEntry entry, int parts, int stride) {
  if (entry.key_count() == 0) return;
  const ErrorSums sums = add_parts(entry.error_parts, parts, stride);
  if (threadIdx.x == 0) entry.decisions->totals.errors += sums;
}

__global__ void write_report(const __grid_constant__ GpuEntry entry) {
  Decisions& decisions = *entry.decisions;
  Totals& totals = decisions.totals;
  totals.computed_pairs += decisions.threshold == 0 ? decisions.visible : decisions.spent;
  totals.visible_pairs += decisions.visible;
  // Only compare_with_exact() sees the rounding.
  if (decisions.keeps_16_bits == 0 && (entry.causal || decisions.threshold == 0)) {
    totals.add_rounding(decisions.rounding, decisions.visible);
  }
  *entry.reported_density = totals.density();
  *entry.reported_error = totals.error();
}

void compare_with_exact(const Context& context, const GpuEntry& entry, const Request& request,
                        Workspace workspace) {
  const unsigned parts = gpu::grid_size(ceil_div(probe_rows(entry.shape), kPartProbes));
  gpu::launch(context, gather_probes, {parts, kThreads}, entry);
  attention::dense_behind({&entry.decisions->threshold}, context,
                          probe_tensor(request.q, entry.probe_q), request.k, request.v,
                          probe_tensor(request.out, entry.probe_out), workspace,
                          request.dense_with(&entry.decisions->length));
  gpu::launch(context, compare_probes, {parts, kThreads}, entry);
  gpu::launch(context, add_errors, {1, kWarpSize}, entry, parts, 1);
}

}  // namespace

void add_to_report(const Context& context, const GpuEntry& entry, const Request& request,
                   Workspace workspace) {
  if (entry.causal) {
    // Exact attention cannot give each gathered query a reach of its own, but the probes can.
    for (int round = 0; round < kReportRounds; ++round) {
      probe(context, entry, round);
      gpu::launch(context, add_errors, {1, kWarpSize}, entry,
                  entry.shape.heads * (kProbes / kPartProbes), kLevels);
    }
  } else {
    compare_with_exact(context, entry, request, workspace);
  }
  gpu::launch(context, write_report, {1, 1}, entry);
}

}  // namespace skiptile::adaptive
