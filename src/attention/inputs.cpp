#include "attention/inputs.h"

#include <algorithm>
#include <cmath>

namespace skiptile::attention {

void check_queries(const Checker& check, const Tensor& q) {
  check.tensor({"q", q}, 4);
  check.dtype({"q", q}, q.device.is_cuda() ? DTypes(kHalfTypes) : DTypes(kFloatTypes));
  const int64_t head_dim = q.size(3);
  check.require(head_dim > 0 && head_dim % 8 == 0 && head_dim <= kMaxHeadDim,
                "q has a head_dim of ", head_dim, ", but needs a multiple of 8 up to ",
                kMaxHeadDim);
  check.in_range("the number of tokens of q", q.size(1), 0, kMaxTokens);
  check.in_range("the batch size", q.size(0), 0, kMaxTokens);
  check.in_range("the number of heads", q.size(2), 0, kMaxTokens);
  check.in_range("batch times heads", q.size(0) * q.size(2), 0, kMaxTokens);
  check.in_range("batch times heads times tiles of 64 queries",
                 q.size(0) * q.size(2) * (q.size(1) / 64 + 2), 0, 1 << 30);
}

Inputs check_inputs(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                    std::optional<float> scale) {
  check_queries(check, q);
  check.tensor({"k", k}, 4);
  check.shaped({"k", k}, {q.size(0), k.size(1), k.size(2), q.size(3)});
  check.shaped({"v", v}, shape_of(k));
  check.same_dtype({"k", k}, {"q", q});
  check.same_dtype({"v", v}, {"q", q});
  check.in_range("the number of tokens of k", k.size(1), 0, kMaxTokens);
  check.require(q.size(2) == 0 || (k.size(2) > 0 && q.size(2) % k.size(2) == 0), "k has ",
                k.size(2), " heads, but their number must divide the ", q.size(2), " heads of q");
  return bind_inputs(check, q, k, v, scale);
}

Inputs bind_inputs(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                   std::optional<float> scale) {
  const double factor = scale ? *scale : 1 / std::sqrt(static_cast<double>(q.size(3)));
  const auto log2_scale = static_cast<float>(std::abs(factor) / kLn2);
  if (!std::isfinite(log2_scale)) {
    check.fail("scale is ", real_text(factor), ", but must be finite");
  }
  const auto size = [](const Tensor& tensor, int dim) {
    return static_cast<int>(tensor.size(dim));
  };
  return {Heads(q),
          Heads(k),
          Heads(v),
          q.dtype,
          {size(q, 0), size(q, 2), size(k, 2), size(q, 1), size(k, 1), size(q, 3)},
          std::max(log2_scale, 1e-30F),  // zero would turn a masked logit into NaN
          factor < 0};
}

}  // namespace skiptile::attention
