// q, k and v, checked and ready for a kernel.
#pragma once

#include "attention/softmax/log_sum.h"
#include "core/checker.h"
#include "core/head_scales.h"
#include "core/rows.h"

namespace skiptile::attention {

inline constexpr int kMaxHeadDim = 256;
inline constexpr int kMaxTokens = 1 << 29;

// [batch, tokens, heads, head_dim].
struct Heads {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t channel_stride = 1;
  bool vector_rows = false;

  Heads() = default;
  explicit Heads(const Tensor& tensor)
      : data(tensor.data),
        batch_stride(tensor.stride(0)),
        token_stride(tensor.stride(1)),
        head_stride(tensor.stride(2)),
        channel_stride(tensor.stride(3)),
        vector_rows(has_vector_rows(tensor)) {}

  SKIPTILE_HD int64_t offset(int64_t batch, int64_t token, int64_t head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }
};

// Where a row begins in its tensor.
struct RowPlace {
  int64_t offset = 0;
  bool exists = false;
};

struct Shape {
  int batch = 0;
  int heads = 0;
  int kv_heads = 0;
  int queries = 0;
  int keys = 0;
  int head_dim = 0;
  int value_dim = 0;

  SKIPTILE_HD int all_heads() const { return batch * heads; }
  SKIPTILE_HD int group() const { return heads / kv_heads; }
  SKIPTILE_HD int kv_head(int head) const { return head / group(); }
  bool empty() const { return all_heads() == 0 || queries == 0; }
};

struct Inputs {
  Heads q;
  Heads k;
  Heads v;
  DType dtype;
  Shape shape;
  // Kernels take the maximum before they scale, so the scale's sign goes into q, exactly.
  float log2_scale;  // |scale| * log2(e), above zero
  bool negate_q;
  DType key_dtype;  // of k and v; only pages may differ from q
  HeadScales k_scale = {};
  HeadScales v_scale = {};

  // The bits to flip in a word that holds two 16-bit elements of q.
  SKIPTILE_HD uint32_t q_pair_signs() const { return negate_q ? 0x80008000U : 0; }
};

// For tensors that have been checked.
Inputs bind_inputs(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                   std::optional<float> scale);

// For v of the shape of k.
Inputs check_inputs(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                    std::optional<float> scale);

// For k and v of any first dimension, and v of any head_dim. All have `rank` dimensions.
void check_keys(const Checker& check, const Tensor& q, Argument k, Argument v, int rank);

// The same for pages, which may be e4m3.
void check_pages(const Checker& check, const Tensor& q, Argument k, Argument v);

// Checks q, and that k has its batch size and head_dim.
void check_batched(const Checker& check, const Tensor& q, const Tensor& k);

void check_head_dim(const Checker& check, Argument tensor);

// Checks q alone, for the functions that size a workspace from it.
void check_queries(const Checker& check, const Tensor& q);

}  // namespace skiptile::attention
