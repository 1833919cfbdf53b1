#include "adaptive/attend/rounding.h"

#include "attention/call.h"
#include "core/gpu.h"

namespace skiptile::adaptive {
namespace {

// A causal call's are its last queries, because only those stand where dense attention puts them.
Tensor probes_of(const Request& request) {
  constexpr int64_t kRoundingProbes = 128;
  const int64_t queries = request.q.size(1);
  const int64_t count = lesser(queries, kRoundingProbes);
  if (request.task.causal) return request.q.slice(1, queries - count, queries);
  Tensor probes = request.q.slice(1, 0, count);
  // An odd step does not keep to one column of an image.
  probes.strides[1] *= (queries / count - 1) | 1;
  return probes;
}

struct Layout {
  Tensor outs[2];
  Workspace for_dense;
  size_t bytes;
};

Layout lay_out(const Request& request, void* memory) {
  const Tensor probes = probes_of(request);
  Cutter cut(memory);
  Layout layout{};
  char* data = nullptr;
  for (Tensor& out : layout.outs) {
    out = Tensor::contiguous(nullptr, probes.dtype,
                             {1, probes.size(1), probes.size(2), request.v.size(3)}, probes.device);
    cut(data, out.elements() * size_of(out.dtype));
    out.data = data;
  }
  const size_t bytes = attention::workspace_bytes(probes, request.k) +
                       attention::int8_workspace_bytes(probes, request.k, request.v);
  cut(data, static_cast<int64_t>(bytes));
  layout.for_dense = {data, bytes};
  layout.bytes = cut.bytes();
  return layout;
}

void compare_on_cpu(const ProbeResults& results) {
  ErrorSums sums{};
  for (int64_t at = 0; at < results.count; ++at) {
    add_difference(load_float(results.exact, results.dtype, at),
                   load_float(results.rounded, results.dtype, at), sums.norms, sums.errors);
  }
  *results.error = static_cast<float>(sums.relative());
}

}  // namespace

size_t rounding_workspace_bytes(const Request& request) { return lay_out(request, nullptr).bytes; }

size_t Request::dense_workspace_bytes() const {
  const size_t exact = attention::workspace_bytes(q, k);
  if (!task.quantises) return exact;
  return greater(exact + attention::int8_workspace_bytes(q, k, v), rounding_workspace_bytes(*this));
}

void measure_rounding(const Context& context, const Request& request,
                      const attention::DenseOptions& options, Workspace workspace, float* error) {
  const Layout layout = lay_out(request, workspace.data);
  const auto& [exact, rounded] = layout.outs;
  attention::DenseOptions in_8_bits = options;
  in_8_bits.precision = Precision::kInt8;
  const Tensor probes = probes_of(request);
  attention::dense(context, probes, request.k, request.v, exact, layout.for_dense, options);
  attention::dense(context, probes, request.k, request.v, rounded, layout.for_dense, in_8_bits);
  ProbeResults results{exact.data, rounded.data, exact.dtype, exact.elements()};
  results.error = error;
  if (!context.device.is_cuda()) return compare_on_cpu(results);
  const gpu::DeviceGuard guard(context.device);
#if SKIPTILE_WITH_CUDA
  compare_on_gpu(context, results);
#endif
}

void attend_to_near_keys(const Context& context, const Request& request,
                         attention::DenseOptions options, Workspace workspace, float* lse) {
  const Tensor& q = request.q;
  options.lse = Tensor::contiguous(lse, DType::kFloat32, {1, q.size(2), q.size(1)}, q.device);
  attention::dense_behind({}, context, q, request.k, request.v, request.out, workspace, options,
                          attention::KeyPart::kNear);
}

}  // namespace skiptile::adaptive
