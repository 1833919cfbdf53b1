#include "rope/apply.h"

#include <algorithm>

#include "core/backend.h"
#include "core/rows.h"

namespace skiptile::rope {
namespace {

void check_tables(const Checker& check, const Tensor& q, const char* name, const Tensor& cos,
                  const Tensor& sin) {
  check.tensor({name, cos}, 2);
  check.dtype({name, cos}, kFloatTypes);
  check.shaped({"the sin of cos_sin", sin}, shape_of(cos));
  check.same_dtype({"the sin of cos_sin", sin}, {"the cos", cos});
  check.in_range("the number of frequencies in cos_sin", cos.size(1), 0, kMaxFrequencies);
  check.require(2 * cos.size(1) <= q.size(-1), name, " rotates ", 2 * cos.size(1),
                " channels, but q has a head_dim of ", q.size(-1));
}

// Checks the positions and the axes, and gives them to the kernel.
void bind_positions(const Checker& check, const Tensor& q, const ApplyOptions& options,
                    ApplyParams& params) {
  const bool has_axes = options.axes || options.axes_tensor;
  check.require(!options.axes || !options.axes_tensor, "give axes or axes_tensor, not both");
  params.axis_count = 1;
  if (!options.positions) {
    check.require(!has_axes, "axes is given, so positions is needed");
    check.require(q.size(-3) <= params.table_rows, "without positions, cos_sin needs a row for ",
                  "each of the ", q.size(-3), " tokens, but has ", params.table_rows);
    return;
  }

  Tensor positions = *options.positions;
  check.tensor({"positions", positions}, 0, Tensor::kMaxRank);
  check.dtype({"positions", positions}, kIndexTypes);
  const auto token_shape = shape_of(q).first(q.rank - 2);
  check.require(positions.rank == q.rank - (has_axes ? 1 : 2) &&
                    std::ranges::equal(shape_of(positions).last(q.rank - 2), token_shape),
                "positions has shape ", shape_of(positions), ", but must be ", token_shape,
                has_axes ? " after a leading dimension of axes" : " when axes is not given");
  if (!has_axes) positions = positions.unsqueezed(0);
  check.in_range("the number of axes in positions", positions.size(0), 1, kMaxAxes);
  params.axis_count = static_cast<int>(positions.size(0));
  params.positions = IndexView(q.rank == 4 ? positions : positions.unsqueezed(1));

  if (options.axes_tensor) {
    check.shaped({"axes", options.axes_tensor}, {params.frequencies});
    check.dtype({"axes", options.axes_tensor}, kIndexTypes);
    params.device_axes = IndexView(*options.axes_tensor);
  } else if (options.axes) {
    const auto count = static_cast<int64_t>(options.axes->size());
    check.require(count == params.frequencies, "axes has ", count, " entries, but cos_sin has ",
                  params.frequencies, " frequencies");
    for (int frequency = 0; frequency < count; ++frequency) {
      const int64_t axis = (*options.axes)[frequency];
      if (axis < 0 || axis >= params.axis_count) params.bad_axis.report(axis, params.axis_count);
      params.packed_axes[frequency / 16] |= static_cast<uint32_t>(axis) << (frequency % 16 * 2);
    }
  }
}

}  // namespace

void check_heads(const Checker& check, const Tensor& q, const std::optional<Tensor>& k) {
  check.tensor({"q", q}, 3, 4);
  check.dtype({"q", q}, kFloatTypes);
  check.in_range("the number of tokens", q.size(-3) * (q.rank == 4 ? q.size(0) : 1), 0);
  check.in_range("the number of heads of q", q.size(-2), 0, 1 << 15);
  if (!k) return;
  check.tensor({"k", k}, q.rank);
  Tensor model = q;
  model.shape[q.rank - 2] = k->size(-2);
  check.shaped({"k", k}, shape_of(model));
  check.same_dtype({"k", k}, {"q", q});
  check.in_range("the number of heads of k", k->size(-2), 0, 1 << 15);
}

void check_positions(const ApplyParams& params) {
  std::array<bool, kMaxAxes> used{};
  for (int frequency = 0; frequency < params.frequencies; ++frequency) {
    const int64_t axis = params.axis_of(frequency);
    params.row_of(axis, 0, 0);
    used[axis] = true;
  }
  for (int axis = 0; axis < params.axis_count; ++axis) {
    for (int index = 0; used[axis] && index < params.all_tokens; ++index) {
      const auto [batch, token] = params.tokens.divide(index);
      params.row_of(axis, batch, token);
    }
  }
}

ApplyParams describe_rotation(const Checker& check, const Tensor& q, const std::optional<Tensor>& k,
                              const char* table_name, const Tables& tables,
                              const ApplyOptions& options) {
  const auto& [cos, sin] = tables;
  check_tables(check, q, table_name, cos, sin);

  ApplyParams params{};
  params.q = Heads(q);
  if (k) params.k = Heads(*k);
  params.dtype = q.dtype;
  params.all_tokens = static_cast<int>(q.size(-3) * (q.rank == 4 ? q.size(0) : 1));
  params.tokens = Divisor(q.size(-3));
  params.frequencies = static_cast<int>(cos.size(1));
  params.adjacent = options.pairing == Pairing::kAdjacent;
  params.vector_aligned = has_vector_rows(q) && (!k || has_vector_rows(*k)) &&
                          params.frequencies * size_of(q.dtype) % 16 == 0;
  params.cos = {cos.data, cos.stride(0), cos.stride(1)};
  params.sin = {sin.data, sin.stride(0), sin.stride(1)};
  params.table_dtype = cos.dtype;
  params.table_rows = cos.size(0);
  params.bad_position =
      check.fault("positions holds {} for token {} of batch entry {}, but cos_sin has {} rows");
  params.bad_axis = check.fault("axes holds {}, but positions has {} axes");
  bind_positions(check, q, options, params);
  return params;
}

void rotate(const Checker& check, const Tensor& q, const std::optional<Tensor>& k,
            const char* table_name, const Tables& tables, const ApplyOptions& options) {
  const Context& context = check.context();
  check_heads(check, q, k);
  const ApplyParams params = describe_rotation(check, q, k, table_name, tables, options);
  check.disjoint({{"q", q}, {"k", k}}, {{table_name, tables.cos},
                                        {table_name, tables.sin},
                                        {"positions", options.positions},
                                        {"axes", options.axes_tensor}});

  if (params.all_tokens == 0 || params.frequencies == 0) return;
  if (params.q.count + params.k.count == 0) return;
  if (!context.device.is_cuda()) check_positions(params);
  run(context, params);
}

void apply(const Context& context, const Tensor& q, const std::optional<Tensor>& k,
           const Tensor& cos, const Tensor& sin, const ApplyOptions& options) {
  rotate(Checker("rope.apply_", context), q, k, "cos_sin", {cos, sin}, options);
}

}  // namespace skiptile::rope
