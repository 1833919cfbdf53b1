// wgmma with a 2:4 operand A.
#pragma once

#include "cuda/ptx/wgmma.cuh"

namespace skiptile::ptx {

// Describes 64 rows of 32 bytes, which lie as unswizzled matrices of 8 x 16 bytes, row-major.
__device__ __forceinline__ uint64_t kept_values_descriptor(uint32_t address) {
  return uint64_t{256 >> 4} << 32 | (128 >> 4) << 16 | (address & 0x3FFFF) >> 4;
}

// clang-format off
#define SKIPTILE_OPERANDS8 SKIPTILE_D4(0), SKIPTILE_D4(4)
#define SKIPTILE_NAMES8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SKIPTILE_OPERANDS76 SKIPTILE_OPERANDS64, SKIPTILE_D4(64), SKIPTILE_D4(68), SKIPTILE_D4(72)
#define SKIPTILE_NAMES76 SKIPTILE_NAMES64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75"
#define SKIPTILE_OPERANDS88 SKIPTILE_OPERANDS76, SKIPTILE_D4(76), SKIPTILE_D4(80), SKIPTILE_D4(84)
#define SKIPTILE_NAMES88 SKIPTILE_NAMES76 ",%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87"
#define SKIPTILE_OPERANDS96 SKIPTILE_OPERANDS88, SKIPTILE_D4(88), SKIPTILE_D4(92)
#define SKIPTILE_NAMES96 SKIPTILE_NAMES88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define SKIPTILE_OPERANDS100 SKIPTILE_OPERANDS96, SKIPTILE_D4(96)
#define SKIPTILE_NAMES100 SKIPTILE_NAMES96 ",%96,%97,%98,%99"
#define SKIPTILE_OPERANDS104 SKIPTILE_OPERANDS100, SKIPTILE_D4(100)
#define SKIPTILE_NAMES104 SKIPTILE_NAMES100 ",%100,%101,%102,%103"
#define SKIPTILE_OPERANDS120 SKIPTILE_OPERANDS104, SKIPTILE_D16(104)
#define SKIPTILE_NAMES120 SKIPTILE_NAMES104 ",%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119"
#define SKIPTILE_OPERANDS128 SKIPTILE_OPERANDS120, SKIPTILE_D4(120), SKIPTILE_D4(124)
#define SKIPTILE_NAMES128 SKIPTILE_NAMES120 ",%120,%121,%122,%123,%124,%125,%126,%127"

#define SKIPTILE_SPARSE(dtype, shape, a_tail, b_tail, n, count, o0, o1, o2, o3, o4, o5, o6)       \
  template <DType kType> requires(kType == DType::dtype)                                          \
  __device__ __forceinline__ void sparse_wgmma(float (&d)[count], const uint32_t* a, uint64_t b,  \
                                               uint32_t nibbles, int accumulate) {                \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #o6 ", 0;"                                    \
                 " wgmma.mma_async.sp.sync.aligned.m64n" #n shape " {" SKIPTILE_NAMES##count "}," \
                 " {%" #o0 ", %" #o1 ", %" #o2 ", %" #o3 "}, %" #o4 ", %" #o5 ", 0, p, 1, 1"      \
                 b_tail "; }"                                                                     \
                 : SKIPTILE_OPERANDS##count                                                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(nibbles),              \
                   "r"(accumulate));                                                              \
  }                                                                                               \
  template <DType kType> requires(kType == DType::dtype)                                          \
  __device__ __forceinline__ void sparse_wgmma(float (&d)[count], uint64_t a, uint64_t b,         \
                                               uint32_t nibbles, int accumulate) {                \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #o3 ", 0;"                                    \
                 " wgmma.mma_async.sp.sync.aligned.m64n" #n shape " {" SKIPTILE_NAMES##count "}," \
                 " %" #o0 ", %" #o1 ", %" #o2 ", 0, p, 1, 1" a_tail b_tail "; }"                  \
                 : SKIPTILE_OPERANDS##count : "l"(a), "l"(b), "r"(nibbles), "r"(accumulate));     \
  }
#define SKIPTILE_SPARSE_ALL_TYPES(...)                                      \
  SKIPTILE_SPARSE(kBFloat16, "k32.f32.bf16.bf16", ", 0", ", 0", __VA_ARGS__) \
  SKIPTILE_SPARSE(kFloat16, "k32.f32.f16.f16", ", 0", ", 0", __VA_ARGS__)    \
  SKIPTILE_SPARSE(kFloat8E4M3, "k64.f32.e4m3.e4m3", "", "", __VA_ARGS__)

// sparse_wgmma(d, a, b, nibbles, accumulate) multiplies 64 rows by n, over 64 bytes of b's rows.
// a is a descriptor or four registers.
SKIPTILE_SPARSE_ALL_TYPES(16, 8, 8, 9, 10, 11, 12, 13, 14)
SKIPTILE_SPARSE_ALL_TYPES(32, 16, 16, 17, 18, 19, 20, 21, 22)
SKIPTILE_SPARSE_ALL_TYPES(64, 32, 32, 33, 34, 35, 36, 37, 38)
SKIPTILE_SPARSE_ALL_TYPES(96, 48, 48, 49, 50, 51, 52, 53, 54)
SKIPTILE_SPARSE_ALL_TYPES(128, 64, 64, 65, 66, 67, 68, 69, 70)
SKIPTILE_SPARSE_ALL_TYPES(152, 76, 76, 77, 78, 79, 80, 81, 82)
SKIPTILE_SPARSE_ALL_TYPES(176, 88, 88, 89, 90, 91, 92, 93, 94)
SKIPTILE_SPARSE_ALL_TYPES(192, 96, 96, 97, 98, 99, 100, 101, 102)
SKIPTILE_SPARSE_ALL_TYPES(200, 100, 100, 101, 102, 103, 104, 105, 106)
SKIPTILE_SPARSE_ALL_TYPES(208, 104, 104, 105, 106, 107, 108, 109, 110)
SKIPTILE_SPARSE_ALL_TYPES(256, 128, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace skiptile::ptx
