#include "attention/inputs.h"

#include <algorithm>
#include <cmath>

namespace skiptile::attention {
namespace {

void check_key_shapes(const Checker& check, const Tensor& q, Argument k, Argument v, int rank) {
  check.tensor(k, rank);
  check.tensor(v, rank);
  Tensor like = *k.tensor;
  like.shape[rank - 1] = q.size(-1);
  check.shaped(k, shape_of(like));
  like.shape[rank - 1] = v.tensor->size(-1);
  check.shaped(v, shape_of(like));
  check_head_dim(check, v);
  check.in_range("the number of tokens of k", like.size(-3), 0, kMaxTokens);
  const int64_t heads = q.size(-2);
  const int64_t kv_heads = like.size(-2);
  check.require(heads == 0 || (kv_heads > 0 && heads % kv_heads == 0), k.name, " has ", kv_heads,
                " heads, but their number must divide the ", heads, " heads of q");
}

}  // namespace

void check_head_dim(const Checker& check, Argument tensor) {
  const int64_t head_dim = tensor.tensor->size(-1);
  check.require(head_dim > 0 && head_dim % 8 == 0 && head_dim <= kMaxHeadDim, tensor.name,
                " has a head_dim of ", head_dim, ", but needs a multiple of 8 up to ", kMaxHeadDim);
}

void check_queries(const Checker& check, const Tensor& q) {
  check.tensor({"q", q}, 4);
  check.dtype({"q", q}, q.device.is_cuda() ? DTypes(kHalfTypes) : DTypes(kFloatTypes));
  check_head_dim(check, {"q", q});
  check.in_range("the number of tokens of q", q.size(1), 0, kMaxTokens);
  check.in_range("the batch size", q.size(0), 0, kMaxTokens);
  check.in_range("the number of heads", q.size(2), 0, kMaxTokens);
  check.in_range("batch times heads", q.size(0) * q.size(2), 0, kMaxTokens);
  check.in_range("batch times heads times tiles of 64 queries",
                 q.size(0) * q.size(2) * (q.size(1) / 64 + 2), 0, 1 << 30);
}

void check_keys(const Checker& check, const Tensor& q, Argument k, Argument v, int rank) {
  check_key_shapes(check, q, k, v, rank);
  check.same_dtype(k, {"q", q});
  check.same_dtype(v, {"q", q});
}

void check_pages(const Checker& check, const Tensor& q, Argument k, Argument v) {
  check_key_shapes(check, q, k, v, 4);
  check_page_types(check, k, v, {"q", q});
}

void check_batched(const Checker& check, const Tensor& q, const Tensor& k) {
  check_queries(check, q);
  check.tensor({"k", k}, 4);
  check.shaped({"k", k}, {q.size(0), k.size(1), k.size(2), q.size(3)});
}

Inputs check_inputs(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                    std::optional<float> scale) {
  check_batched(check, q, k);
  check.shaped({"v", v}, shape_of(k));
  check_keys(check, q, {"k", k}, {"v", v}, 4);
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
          {size(q, 0), size(q, 2), size(k, 2), size(q, 1), size(k, 1), size(q, 3), size(v, 3)},
          std::max(log2_scale, 1e-30F),  // zero would turn a masked logit into NaN
          factor < 0,
          k.dtype};
}

}  // namespace skiptile::attention
