// Warp-wide matrix instructions, on any sm_80+ GPU.
//
// In an accumulator of 16 x N, a thread's value i stands in row lane / 4 + 8 * (i / 2 % 2) and
// column 8 * (i / 4) + 2 * (lane % 4) + i % 2. wgmma keeps that layout for each of its four warps.
#pragma once

#include "skiptile/tensor.h"

namespace skiptile::ptx {

// Four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void load_matrices(uint32_t* parts, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])
               : "r"(address)
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t* parts, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])
               : "r"(address)
               : "memory");
}

// The reverse of a transposed load, for two matrices. Hopper only.
__device__ __forceinline__ void store_matrices_transposed(uint32_t address, uint32_t first,
                                                          uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address),
               "r"(first), "r"(second)
               : "memory");
}

// The reverse of load_matrices(). Hopper only.
__device__ __forceinline__ void store_matrices(uint32_t address, uint4 parts) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(parts.x), "r"(parts.y), "r"(parts.z), "r"(parts.w)
               : "memory");
}

// Of one 8 x 8 matrix that a warp holds.
__device__ __forceinline__ uint32_t transposed(uint32_t part) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(part));
  return part;
}

// d[0..4) += a[0..4) * b[0..2): 16 x 16 times 16 x 8.
template <DType kType>
__device__ __forceinline__ void mma(float* d, const uint32_t* a, const uint32_t* b) {
#define SKIPTILE_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kType == DType::kBFloat16) {
    SKIPTILE_MMA("bf16");
  } else {
    SKIPTILE_MMA("f16");
  }
#undef SKIPTILE_MMA
}

// The same for 16 x 32 times 32 x 8 in int8 or uint8. d holds the bits of int32.
template <DType kType>
__device__ __forceinline__ void integer_mma(float* d, const uint32_t* a, const uint32_t* b) {
  int sums[4];
#pragma unroll
  for (int at = 0; at < 4; ++at) sums[at] = __float_as_int(d[at]);
#define SKIPTILE_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type "." type                 \
      ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kType == DType::kInt8) {
    SKIPTILE_MMA("s8");
  } else {
    SKIPTILE_MMA("u8");
  }
#undef SKIPTILE_MMA
#pragma unroll
  for (int at = 0; at < 4; ++at) d[at] = __int_as_float(sums[at]);
}

// d[0..4) += a[0..4) * b[0..4): a 2:4 matrix of 16 x 32 times 32 x 8. The first two lanes of each
// four give the nibbles.
template <DType kType>
__device__ __forceinline__ void sparse_mma(float* d, const uint32_t* a, const uint32_t* b,
                                           uint32_t nibbles) {
#define SKIPTILE_MMA(type)                                                                      \
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." type "." type               \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, 0;"  \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), \
        "r"(nibbles))
  if constexpr (kType == DType::kBFloat16) {
    SKIPTILE_MMA("bf16");
  } else {
    SKIPTILE_MMA("f16");
  }
#undef SKIPTILE_MMA
}

// The same for int8, over 64 columns. Every lane gives nibbles, and the sums wrap.
template <DType kType>
requires(kType == DType::kInt8) __device__ __forceinline__
    void sparse_mma(uint32_t* d, const uint32_t* a, const uint32_t* b, uint32_t nibbles) {
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k64.row.col.s32.s8.s8.s32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, 0;"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]),
        "r"(nibbles));
}

}  // namespace skiptile::ptx
