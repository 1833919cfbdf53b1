// 2:4 sparse weights. A matrix is [N, K] or [L, N, K]; its portable form is values [N, K / 2] and
// int32 meta [N, ceil(K / 32)]. See docs/sparse24.md.
#pragma once

#include <optional>

#include "skiptile/context.h"
#include "skiptile/error.h"
#include "skiptile/tensor.h"

namespace skiptile::sparse24 {

// Copies weight to out, keeping the two highest scores (by default |weight|) of each four.
void prune(const Context& context, const Tensor& weight, const std::optional<Tensor>& scores,
           const Tensor& out);

// Synchronises, to throw for the first group with more than two non-zeros.
void compress(const Context& context, const Tensor& weight, const Tensor& values,
              const Tensor& meta);

void decompress(const Context& context, const Tensor& values, const Tensor& meta,
                const Tensor& out);

// Zeroes, in place, what meta does not keep.
void mask(const Context& context, const Tensor& weight, const Tensor& meta);

// Adds A times b transposed to d, without tensor cores. values and meta describe A [M, K]; b is
// [N, K] and d is [M, N]. Sums are fp32, or int32 for int8.
void add_product(const Context& context, const Tensor& d, const Tensor& values, const Tensor& meta,
                 const Tensor& b);

// A weight [N, K] in the layout that linear() reads on one device. The layout may change with any
// release, so store the portable form.
struct PackedWeight {
  Tensor data;  // contiguous, aligned to 16 bytes, of the weight's dtype and of packed_shape()
  int64_t rows = 0;
  int64_t columns = 0;
};

std::array<int64_t, 3> packed_shape(int64_t rows, int64_t columns, DType dtype, Device device);

// Fills `data`. Synchronises, to throw for the first bad nibble.
void pack(const Context& context, const Tensor& values, const Tensor& meta, const Tensor& data);

void unpack(const Context& context, const PackedWeight& weight, const Tensor& values,
            const Tensor& meta);

struct LinearOptions {
  std::optional<Tensor> bias;     // [N], of any float dtype
  std::optional<Tensor> scale;    // for fp8: fp32 [N]
  std::optional<Tensor> x_scale;  // for fp8: fp32, shaped as x without its last dimension
};

// On a GPU, zero if x's rows are aligned runs of 16 bytes.
size_t linear_workspace_bytes(const Tensor& x);

// out [..., N], of any float dtype, is x [..., K] times the weight transposed.
void linear(const Context& context, const Tensor& x, const PackedWeight& weight, const Tensor& out,
            Workspace workspace = {}, const LinearOptions& options = {});

}  // namespace skiptile::sparse24
