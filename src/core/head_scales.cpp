#include "core/head_scales.h"

namespace skiptile {

HeadScales::HeadScales(const Checker& check, Argument scales, Argument pages) {
  if (scales.tensor == nullptr) return;
  check.require(pages.tensor->dtype == DType::kFloat8E4M3, scales.name, " is given, but ",
                pages.name, " has dtype ", pages.tensor->dtype, ", and only ", DType::kFloat8E4M3,
                " has scales");
  check.tensor(scales, 0, 1);
  check.dtype(scales, kFloat32Only);
  const int64_t count = scales.tensor->elements();
  const int64_t heads = pages.tensor->size(-2);
  check.require(count == 1 || count == heads, scales.name, " has ", count,
                " values, but needs one, or one for each of the ", heads, " heads of ", pages.name);
  data_ = static_cast<const float*>(scales.tensor->data);
  stride_ = count == 1 ? 0 : scales.tensor->stride(0);
}

void check_page_types(const Checker& check, Argument k_pages, Argument v_pages, Argument model) {
  if (k_pages.tensor->dtype == DType::kFloat8E4M3) return check.same_dtype(v_pages, k_pages);
  check.same_dtype(k_pages, model);
  check.same_dtype(v_pages, model);
}

}  // namespace skiptile
