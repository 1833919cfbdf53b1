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

}  // namespace skiptile::sparse24
