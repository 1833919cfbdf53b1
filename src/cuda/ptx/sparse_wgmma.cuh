// wgmma with a 2:4 operand A.
#pragma once

#include "cuda/ptx/wgmma.cuh"

namespace skiptile::ptx {

// Describes 64 rows of 32 bytes, which lie as unswizzled matrices of 8 x 16 bytes, row-major.
__device__ __forceinline__ uint64_t kept_values_descriptor(uint32_t address) {
  return uint64_t{256 >> 4} << 32 | (128 >> 4) << 16 | address_field(address);
}

// clang-format off
#define SKIPTILE_OPERANDS8 SKIPTILE_D4(0), SKIPTILE_D4(4)
#define SKIPTILE_NAMES8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SKIPTILE_OPERANDS24 SKIPTILE_OPERANDS16, SKIPTILE_D4(16), SKIPTILE_D4(20)
#define SKIPTILE_NAMES24 SKIPTILE_NAMES16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SKIPTILE_OPERANDS56 SKIPTILE_OPERANDS48, SKIPTILE_D4(48), SKIPTILE_D4(52)
#define SKIPTILE_NAMES56 SKIPTILE_NAMES48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define SKIPTILE_OPERANDS76 SKIPTILE_OPERANDS64, SKIPTILE_D4(64), SKIPTILE_D4(68), SKIPTILE_D4(72)
#define SKIPTILE_NAMES76 SKIPTILE_NAMES64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75"
#define SKIPTILE_OPERANDS80 SKIPTILE_OPERANDS76, SKIPTILE_D4(76)
#define SKIPTILE_NAMES80 SKIPTILE_NAMES76 ",%76,%77,%78,%79"
#define SKIPTILE_OPERANDS104 SKIPTILE_OPERANDS96, SKIPTILE_D4(96), SKIPTILE_D4(100)
#define SKIPTILE_NAMES104 SKIPTILE_NAMES96 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define SKIPTILE_OPERANDS112 SKIPTILE_OPERANDS104, SKIPTILE_D4(104), SKIPTILE_D4(108)
#define SKIPTILE_NAMES112 SKIPTILE_NAMES104 ",%104,%105,%106,%107,%108,%109,%110,%111"

#define SKIPTILE_SPARSE(dtype, shape, tail, n, count, o0, o1, o2, o3)                             \
  template <DType kType> requires(kType == DType::dtype)                                          \
  __device__ __forceinline__ void sparse_wgmma(float (&d)[count], uint64_t a, uint64_t b,         \
                                               uint32_t nibbles, int accumulate) {                \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #o3 ", 0;"                                    \
                 " wgmma.mma_async.sp.sync.aligned.m64n" #n shape " {" SKIPTILE_NAMES##count "}," \
                 " %" #o0 ", %" #o1 ", %" #o2 ", 0, p, 1, 1" tail "; }"                           \
                 : SKIPTILE_OPERANDS##count : "l"(a), "l"(b), "r"(nibbles), "r"(accumulate));     \
  }
#define SKIPTILE_SPARSE_ALL_TYPES(...)                                   \
  SKIPTILE_SPARSE(kBFloat16, "k32.f32.bf16.bf16", ", 0, 0", __VA_ARGS__) \
  SKIPTILE_SPARSE(kFloat16, "k32.f32.f16.f16", ", 0, 0", __VA_ARGS__)    \
  SKIPTILE_SPARSE(kFloat8E4M3, "k64.f32.e4m3.e4m3", "", __VA_ARGS__)

// sparse_wgmma(d, a, b, nibbles, accumulate) multiplies 64 rows by n, over 64 bytes of b's rows.
// a and b are descriptors.
SKIPTILE_SPARSE_ALL_TYPES(16, 8, 8, 9, 10, 11)
SKIPTILE_SPARSE_ALL_TYPES(32, 16, 16, 17, 18, 19)
SKIPTILE_SPARSE_ALL_TYPES(48, 24, 24, 25, 26, 27)
SKIPTILE_SPARSE_ALL_TYPES(64, 32, 32, 33, 34, 35)
SKIPTILE_SPARSE_ALL_TYPES(80, 40, 40, 41, 42, 43)
SKIPTILE_SPARSE_ALL_TYPES(96, 48, 48, 49, 50, 51)
SKIPTILE_SPARSE_ALL_TYPES(112, 56, 56, 57, 58, 59)
SKIPTILE_SPARSE_ALL_TYPES(128, 64, 64, 65, 66, 67)
SKIPTILE_SPARSE_ALL_TYPES(152, 76, 76, 77, 78, 79)
SKIPTILE_SPARSE_ALL_TYPES(160, 80, 80, 81, 82, 83)
SKIPTILE_SPARSE_ALL_TYPES(192, 96, 96, 97, 98, 99)
SKIPTILE_SPARSE_ALL_TYPES(208, 104, 104, 105, 106, 107)
SKIPTILE_SPARSE_ALL_TYPES(224, 112, 112, 113, 114, 115)
SKIPTILE_SPARSE_ALL_TYPES(256, 128, 128, 129, 130, 131)
// clang-format on

}  // namespace skiptile::ptx
