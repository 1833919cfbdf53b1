#include "skiptile/attention.h"

#include <algorithm>

#include "attention/forward/forward.h"
#include "core/backend.h"

namespace skiptile::attention {
namespace {

// About half of an H100's L2 cache.
constexpr int64_t kCachedKeyBytes = 24 << 20;

class Call {
 public:
  Call(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
       std::optional<float> scale, bool causal)
      : check_(check), q_(q), k_(k), v_(v), params_{check_inputs(check, q, k, v, scale)} {
    mask().causal = causal;
    mask().key_lengths.limit = shape().keys;
    if (!causal || shape().empty()) return;
    const int64_t head_bytes = int64_t{2} * shape().keys * shape().head_dim * size_of(q.dtype);
    const int64_t kv_heads = std::max<int64_t>(kCachedKeyBytes / (head_bytes + 1), 1);
    mask().heads_together = static_cast<int>(
        std::min<int64_t>(kv_heads * (shape().heads / shape().kv_heads), shape().all_heads()));
  }

  const Shape& shape() const { return params_.shape; }
  DenseMask& mask() { return params_.mask.dense; }

  // `mask_tensor` is the one input besides q, k and v.
  void run_into(const Tensor& out, const std::optional<Tensor>& lse, Workspace workspace,
                Argument mask_tensor) {
    check_.shaped({"out", out}, shape_of(q_));
    check_.same_dtype({"out", out}, {"q", q_});
    check_.shaped({"lse", lse}, {shape().batch, shape().heads, shape().queries});
    check_.dtype({"lse", lse}, kFloat32Only);
    const Tensor scratch = check_.workspace(workspace, workspace_bytes(q_, k_));
    check_.disjoint({{"out", out}, {"lse", lse}, {"workspace", scratch}},
                    {{"q", q_}, {"k", k_}, {"v", v_}, mask_tensor});
    if (shape().empty()) return;

    params_.out = Heads(out);
    if (lse) {
      params_.lse = static_cast<float*>(lse->data);
      std::copy_n(lse->strides.begin(), 3, params_.lse_strides);
    }
    params_.next_work = static_cast<int*>(workspace.data);
    run(check_.context(), params_);
  }

 private:
  const Checker& check_;
  const Tensor& q_;
  const Tensor& k_;
  const Tensor& v_;
  EngineParams params_;
};

}  // namespace

size_t workspace_bytes(const Tensor& q, const Tensor& /*k*/) {
  return q.device.is_cuda() ? kEngineBytes : 0;
}

void dense(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
           const Tensor& out, Workspace workspace, const DenseOptions& options) {
  const Checker check("attention.dense", context);
  Call call(check, q, k, v, options.scale, options.causal);
  const Argument lengths("key_lengths", options.key_lengths);
  call.mask().key_lengths = check_lengths(check, lengths, call.shape().batch, call.shape().keys,
                                          "key_lengths[{}] is {}, but k has {} tokens");
  call.run_into(out, options.lse, workspace, lengths);
}

void block_sparse(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                  const Tensor& block_mask, const Tensor& out, Workspace workspace,
                  const BlockSparseOptions& options) {
  const Checker check("attention.block_sparse", context);
  Call call(check, q, k, v, options.scale, options.causal);
  const Shape& shape = call.shape();
  const int64_t block = options.block_size;
  check.require(block == 64 || block == 128, "block_size is ", block, ", but must be 64 or 128");
  const Argument mask("block_mask", block_mask);
  constexpr DType kMaskTypes[] = {DType::kBool};
  check.tensor(mask, 4);
  check.dtype(mask, kMaskTypes);
  check.shaped(
      mask, {block_mask.size(0) == 1 ? 1 : shape.batch, block_mask.size(1) == 1 ? 1 : shape.heads,
             ceil_div(shape.queries, block), ceil_div(shape.keys, block)});

  call.mask().blocks = IndexView(block_mask);
  for (const int dim : {0, 1}) {
    if (block_mask.size(dim) == 1) call.mask().blocks.strides[dim] = 0;
  }
  call.mask().block_size = static_cast<int>(block);
  call.run_into(out, options.lse, workspace, mask);
}

}  // namespace skiptile::attention
