#include "sparse24/product/product.h"

#include "core/backend.h"
#include "core/rows.h"
#include "skiptile/sparse24.h"

namespace skiptile::sparse24 {

void add_product(const Context& context, const Tensor& d, const Tensor& values, const Tensor& meta,
                 const Tensor& b) {
  const Checker check("sparse24.add_product_", context);
  const Extent extent = check_values(check, {"values", values});
  check_meta(check, meta, values, extent);
  check.tensor({"b", b}, values.rank);
  check.in_range("the number of rows of b", b.size(-2), 0, 1 << 30);
  check_sized(check, {"b", b}, values, b.size(-2), extent.columns);
  check.same_dtype({"b", b}, {"values", values});
  check_sized(check, {"d", d}, values, extent.rows, b.size(-2));
  constexpr DType kSumTypes[] = {DType::kInt32, DType::kFloat32, DType::kFloat16, DType::kBFloat16};
  check.dtype({"d", d}, values.dtype == DType::kInt8 ? DTypes(kSumTypes) : DTypes(kFloatTypes));
  check.disjoint({{"d", d}}, {{"values", values}, {"meta", meta}, {"b", b}});
  if (extent.empty() || d.elements() == 0) return;

  const bool widens = values.dtype == DType::kFloat8E4M3;
  const ProductParams params{extent,
                             static_cast<int>(b.size(-2)),
                             Matrix(values),
                             Meta(check, meta),
                             Matrix(b),
                             Matrix(d),
                             !widens && has_vector_rows(values),
                             !widens && has_vector_rows(b)};
  check_nibbles(check, params.meta, extent);
  run(context, params);
}

}  // namespace skiptile::sparse24
