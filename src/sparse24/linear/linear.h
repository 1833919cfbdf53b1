// x times a packed weight, transposed.
#pragma once

#include "sparse24/packed/packed.h"

namespace skiptile::sparse24 {

// A vector of floats that may be absent.
struct Terms {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t stride = 0;

  Terms() = default;
  explicit Terms(const std::optional<Tensor>& vector) {
    if (!vector) return;
    data = vector->data;
    dtype = vector->dtype;
    stride = vector->stride(0);
  }

  SKIPTILE_HD float bias(int index) const {
    return data == nullptr ? 0.0F : load_float(data, dtype, index * stride);
  }
  SKIPTILE_HD float scale(int index) const {
    return data == nullptr ? 1.0F : static_cast<const float*>(data)[index * stride];
  }
};

// What turns the sums of one of the weight's rows into results.
struct RowTerms {
  float scale;
  float bias;

  SKIPTILE_HD float apply(float sum, float token_scale) const {
    return sum * token_scale * scale + bias;
  }
};

struct LinearParams {
  PackedMatrix weight;
  int tokens;
  Matrix x;
  Matrix out;
  bool vector_out;  // its rows are aligned runs of 16 bytes
  Terms bias;
  Terms scale;
  Terms x_scale;
  void* staging;  // the CPU's panel; on a GPU, where x must first be copied to, or null

  // Both take indices in the padding too.
  SKIPTILE_HD RowTerms row_terms(int row) const {
    row = lesser(row, weight.rows - 1);
    return {scale.scale(row), bias.bias(row)};
  }
  SKIPTILE_HD float token_scale(int token) const {
    return x_scale.scale(lesser(token, tokens - 1));
  }

  SKIPTILE_HD void store(int token, int row, float result) const {
    if (token < tokens && row < weight.rows) {
      store_float(out.data, out.dtype, out.offset(0, token, row), result);
    }
  }
};

// The tokens that the CPU widens to fp32 at a time. They stay in the L2 cache while the weight
// streams past.
struct Panel {
  static constexpr int64_t kFloats = 64 << 10;

  int64_t pitch;
  int tokens;

  SKIPTILE_HD Panel(int64_t all_tokens, int64_t columns)
      : pitch(round_up(greater<int64_t>(columns, 1), 4 * CpuLayout::kGroups)),
        tokens(static_cast<int>(lesser<int64_t>(all_tokens, round_up(kFloats / pitch + 1, 8)))) {}
};

// The tokens that a CPU with bf16 products takes at a time, in their own type.
struct Bf16Block {
  static constexpr int kLeastTokens = 12;  // fewer do not repay spreading the weight out
  static constexpr int kTokenStep = 32;
  static constexpr int kMostTokens = 256;
  static constexpr int64_t kElements = 4 << 20;

  int64_t pitch;
  int tokens;

  SKIPTILE_HD Bf16Block(int64_t all_tokens, int64_t columns)
      : pitch(Panel(all_tokens, columns).pitch),
        tokens(static_cast<int>(round_up(
            lesser(all_tokens, clamped<int64_t>(kElements / pitch, 1, kMostTokens)), kTokenStep))) {
  }

  SKIPTILE_HD static bool suits(DType dtype, int64_t all_tokens) {
    return dtype == DType::kBFloat16 && all_tokens >= kLeastTokens;
  }
  // With room to align them to a cache line.
  SKIPTILE_HD int64_t bytes() const { return 2 * pitch * tokens + 64; }
};

// The bytes of a row of x that GPU kernels read, and so of a staged row.
SKIPTILE_HD int64_t padded_row_bytes(int64_t columns, int element_bytes) {
  return greater<int64_t>(round_up(columns * element_bytes, 16), 16);
}

void run_cuda(const Context& context, const LinearParams& params);
// The part of that after staging, on Hopper.
void launch_hopper_linear(const Context& context, const LinearParams& params);
template <Isa>
void run_cpu(const LinearParams& params);

}  // namespace skiptile::sparse24
