#include "sparse24/format/format.h"

#include "core/backend.h"
#include "core/rows.h"
#include "skiptile/sparse24.h"

namespace skiptile::sparse24 {
namespace {

using Operation = FormatParams::Operation;

FormatParams start(Operation operation, Extent extent, DType dtype) {
  FormatParams params{};
  params.operation = operation;
  params.extent = extent;
  params.element_bytes = size_of(dtype);
  params.encoding = Encoding::of(dtype);
  params.vector_aligned = extent.columns % 32 == 0;
  return params;
}

// `packet` is how many of the tensor's elements stand for 8 dense columns.
Matrix bind(FormatParams& params, const Tensor& tensor, int packet = 8) {
  const int bytes = lesser(packet * size_of(tensor.dtype), 16);
  params.vector_aligned &= has_dense_rows(tensor) && row_alignment(tensor) >= bytes;
  return Matrix(tensor);
}

Meta bind_meta(FormatParams& params, const Checker& check, const Tensor& meta) {
  params.vector_aligned &= has_dense_rows(meta);
  return {check, meta};
}

}  // namespace

void prune(const Context& context, const Tensor& weight, const std::optional<Tensor>& scores,
           const Tensor& out) {
  const Checker check("sparse24.prune", context);
  const Extent extent = check_dense(check, {"weight", weight});
  check.shaped({"scores", scores}, shape_of(weight));
  if (scores && scores->dtype != weight.dtype) check.dtype({"scores", scores}, kFloatTypes);
  check.shaped({"out", out}, shape_of(weight));
  check.same_dtype({"out", out}, {"weight", weight});
  check.disjoint({{"out", out}}, {{"weight", weight}, {"scores", scores}});
  if (extent.empty()) return;

  FormatParams params = start(Operation::kPrune, extent, weight.dtype);
  params.weight = bind(params, weight);
  params.out = bind(params, out);
  if (scores) params.scores = bind(params, *scores);
  run(context, params);
}

void compress(const Context& context, const Tensor& weight, const Tensor& values,
              const Tensor& meta) {
  const Checker check("sparse24.compress", context);
  const Extent extent = check_dense(check, {"weight", weight});
  check_sized(check, {"values", values}, weight, extent.rows, extent.columns / 2);
  check.same_dtype({"values", values}, {"weight", weight});
  check_meta(check, meta, weight, extent);
  check.disjoint({{"values", values}, {"meta", meta}}, {{"weight", weight}});
  refuse_capture(check, "compress weights beforehand");
  if (extent.empty()) return;

  FormatParams params = start(Operation::kCompress, extent, weight.dtype);
  params.weight = bind(params, weight);
  params.values = bind(params, values, 4);
  params.meta = bind_meta(params, check, meta);
  params.too_dense = check.fault(
      weight.rank == 3 ? "weight has more than two non-zeros in the group of four at row {}, "
                         "column {} of matrix {}; prune it first"
                       : "weight has more than two non-zeros in the group of four at row {}, "
                         "column {}; prune it first");
  run(context, params);
}

void decompress(const Context& context, const Tensor& values, const Tensor& meta,
                const Tensor& out) {
  const Checker check("sparse24.decompress", context);
  const Extent extent = check_values(check, {"values", values});
  check_meta(check, meta, values, extent);
  check_sized(check, {"out", out}, values, extent.rows, extent.columns);
  check.same_dtype({"out", out}, {"values", values});
  check.disjoint({{"out", out}}, {{"values", values}, {"meta", meta}});
  if (extent.empty()) return;

  FormatParams params = start(Operation::kDecompress, extent, values.dtype);
  params.values = bind(params, values, 4);
  params.out = bind(params, out);
  params.meta = bind_meta(params, check, meta);
  check_nibbles(check, params.meta, extent);
  run(context, params);
}

void mask(const Context& context, const Tensor& weight, const Tensor& meta) {
  const Checker check("sparse24.mask_", context);
  const Extent extent = check_dense(check, {"weight", weight});
  check_meta(check, meta, weight, extent);
  check.disjoint({{"weight", weight}}, {{"meta", meta}});
  if (extent.empty()) return;

  FormatParams params = start(Operation::kMask, extent, weight.dtype);
  params.weight = params.out = bind(params, weight);
  params.meta = bind_meta(params, check, meta);
  check_nibbles(check, params.meta, extent);
  run(context, params);
}

}  // namespace skiptile::sparse24
