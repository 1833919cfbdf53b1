#include "sparse24/linear/linear.h"

#include "core/backend.h"
#include "core/rows.h"

namespace skiptile::sparse24 {
namespace {

constexpr int64_t kMaxTokens = 1 << 30;

bool has_whole_vectors(const Tensor& rows) {
  return has_vector_rows(rows) && rows.size(-1) > 0 &&
         rows.size(-1) * size_of(rows.dtype) % 16 == 0;
}

// Whether TMA can address it.
bool is_plain(const Tensor& rows) {
  for (int dim = 0; dim + 1 < rows.rank; ++dim) {
    if (rows.shape[dim] > 1 && rows.strides[dim] <= 0) return false;
  }
  return has_whole_vectors(rows);
}

int64_t leading_elements(const Tensor& tensor, int dims) {
  int64_t count = 1;
  for (int dim = 0; dim < dims; ++dim) count *= tensor.shape[dim];
  return count;
}

// The first `dims` dimensions as one, if a single stride can walk them.
std::optional<Tensor> merged(const Tensor& tensor, int dims) {
  int64_t count = 1;
  int64_t stride = 0;
  for (int dim = dims - 1; dim >= 0; --dim) {
    if (tensor.shape[dim] == 1) continue;
    if (count == 1) stride = tensor.strides[dim];
    if (tensor.strides[dim] != stride * count) return std::nullopt;
    count *= tensor.shape[dim];
  }
  if (tensor.rank == dims)
    return Tensor{tensor.data, tensor.dtype, tensor.device, 1, {count}, {stride}};
  return Tensor{tensor.data,
                tensor.dtype,
                tensor.device,
                2,
                {count, tensor.size(-1)},
                {stride, tensor.stride(-1)}};
}

// Leading dimensions that no one stride walks are taken an index at a time.
// NOLINTNEXTLINE(misc-no-recursion): no deeper than the rank
void run_merged(const Context& context, LinearParams& params, const Tensor& x, const Tensor& out,
                const std::optional<Tensor>& x_scale) {
  const int dims = x.rank - 1;
  const auto x_rows = merged(x, dims);
  const auto out_rows = merged(out, dims);
  const auto scales = x_scale ? merged(*x_scale, dims) : std::nullopt;
  if (x_rows && out_rows && scales.has_value() == x_scale.has_value()) {
    params.tokens = static_cast<int>(x_rows->size(0));
    params.x = Matrix(*x_rows);
    params.out = Matrix(*out_rows);
    params.vector_out = is_plain(*out_rows);
    params.x_scale = Terms(scales);
    return run(context, params);
  }
  int dim = 0;
  while (x.shape[dim] == 1) ++dim;
  for (int64_t at = 0; at < x.shape[dim]; ++at) {
    const auto part = [&](const Tensor& whole) { return whole.slice(dim, at, at + 1); };
    run_merged(context, params, part(x), part(out),
               x_scale ? std::optional(part(*x_scale)) : std::nullopt);
  }
}

}  // namespace

size_t linear_workspace_bytes(const Tensor& x) {
  if (x.rank < 1 || x.rank > Tensor::kMaxRank) return 0;
  const int64_t tokens = leading_elements(x, x.rank - 1);
  if (tokens > kMaxTokens) return 0;
  if (x.device.is_cuda()) {
    return is_plain(x) ? 0 : tokens * padded_row_bytes(x.size(-1), size_of(x.dtype));
  }
  const Panel panel(tokens, x.size(-1));
  const int64_t widened = panel.tokens * panel.pitch * int64_t{sizeof(float)};
  return greater(widened,
                 Bf16Block::suits(x.dtype, tokens) ? Bf16Block(tokens, x.size(-1)).bytes() : 0);
}

void linear(const Context& context, const Tensor& x, const PackedWeight& weight, const Tensor& out,
            Workspace workspace, const LinearOptions& options) {
  const Checker check("sparse24.linear", context);
  check.tensor({"x", x}, 1, Tensor::kMaxRank);
  const PackedMatrix packed(check, weight);
  check.same_dtype({"x", x}, {"packed", weight.data});
  check.require(x.size(-1) == packed.columns, "x has shape ", shape_of(x),
                ", but its last dimension must be the weight's K, ", int64_t{packed.columns});
  const int64_t tokens = leading_elements(x, x.rank - 1);
  check.in_range("the number of tokens", tokens, 0, kMaxTokens);
  Tensor result = x;
  result.shape[x.rank - 1] = packed.rows;
  check.shaped({"out", out}, shape_of(result));
  check.dtype({"out", out}, kFloatTypes);

  const Argument bias{"bias", options.bias};
  const Argument scale{"scale", options.scale};
  const Argument x_scale{"x_scale", options.x_scale};
  check.shaped(bias, {packed.rows});
  check.dtype(bias, kFloatTypes);
  check.shaped(scale, {packed.rows});
  check.shaped(x_scale, shape_of(x).first(x.rank - 1));
  for (const Argument& argument : {scale, x_scale}) {
    check.dtype(argument, kFloat32Only);
    check.require(argument.tensor == nullptr || x.dtype == DType::kFloat8E4M3, argument.name,
                  " is for fp8 weights, but the weight has dtype ", x.dtype);
  }
  const Tensor staging = check.workspace(workspace, linear_workspace_bytes(x));
  check.disjoint({{"out", out}, {"workspace", staging}},
                 {{"x", x}, {"packed", weight.data}, bias, scale, x_scale});
  if (tokens == 0 || packed.rows == 0) return;

  LinearParams params{.weight = packed,
                      .bias = Terms(options.bias),
                      .scale = Terms(options.scale),
                      .staging = staging.size(0) > 0 ? staging.data : nullptr};
  run_merged(context, params, x, out, options.x_scale);
}

}  // namespace skiptile::sparse24
