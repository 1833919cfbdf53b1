// Hopper's asynchronous matrix product, issued by a warpgroup of four warps.
#pragma once

#include <concepts>

#include "skiptile/tensor.h"

namespace skiptile::ptx {

inline constexpr int kWarpgroupThreads = 128;

// A descriptor's field for a shared address, whose upper bits hold the block's rank in its cluster.
__device__ __forceinline__ uint32_t address_field(uint32_t address) {
  return (address & 0x3FFFF) >> 4;
}

// Describes an operand in the layout of gpu::SwizzledTile. `panel_bytes` counts only for a B that
// is transposed and more than 64 elements wide.
class MatrixDescriptor {
 public:
  __device__ explicit MatrixDescriptor(uint32_t address, uint32_t panel_bytes = 16)
      : low_(address_field(address) | panel_bytes >> 4 << 16) {}

  __device__ uint64_t at(uint32_t byte_offset) const {
    constexpr uint64_t kSwizzle128 = 1ULL << 62;
    constexpr uint64_t kEightRows = uint64_t{1024 >> 4} << 32;
    return kSwizzle128 | kEightRows | (low_ + (byte_offset >> 4));
  }

 private:
  uint32_t low_;
};

// Describes an operand that lies in cells of 8 rows by 16 bytes, with the cells of each 8 rows side
// by side.
template <int kRowBytes>
class CellDescriptor {
 public:
  __device__ explicit CellDescriptor(uint32_t address)
      : low_(address_field(address) | 128 >> 4 << 16) {}

  __device__ uint64_t at(uint32_t byte_offset) const {
    return uint64_t{8 * kRowBytes >> 4} << 32 | (low_ + (byte_offset >> 4));
  }

 private:
  uint32_t low_;
};

// Orders earlier writes to registers before the products that follow.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving work on these registers across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

template <std::integral T, int kCount>
__device__ __forceinline__ void pin(T (&registers)[kCount]) {
#pragma unroll
  for (T& value : registers) asm volatile("" : "+r"(value)::"memory");
}

template <int kRegisters>
__device__ __forceinline__ void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// clang-format off
#define SKIPTILE_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SKIPTILE_D16(i) SKIPTILE_D4(i), SKIPTILE_D4(i + 4), SKIPTILE_D4(i + 8), SKIPTILE_D4(i + 12)
#define SKIPTILE_OPERANDS16 SKIPTILE_D16(0)
#define SKIPTILE_NAMES16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SKIPTILE_OPERANDS32 SKIPTILE_OPERANDS16, SKIPTILE_D16(16)
#define SKIPTILE_NAMES32 SKIPTILE_NAMES16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SKIPTILE_OPERANDS40 SKIPTILE_OPERANDS32, SKIPTILE_D4(32), SKIPTILE_D4(36)
#define SKIPTILE_NAMES40 SKIPTILE_NAMES32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SKIPTILE_OPERANDS48 SKIPTILE_OPERANDS32, SKIPTILE_D16(32)
#define SKIPTILE_NAMES48 SKIPTILE_NAMES32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SKIPTILE_OPERANDS64 SKIPTILE_OPERANDS48, SKIPTILE_D16(48)
#define SKIPTILE_NAMES64 SKIPTILE_NAMES48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SKIPTILE_OPERANDS96 SKIPTILE_OPERANDS64, SKIPTILE_D16(64), SKIPTILE_D16(80)
#define SKIPTILE_NAMES96 SKIPTILE_NAMES64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define SKIPTILE_OPERANDS128 SKIPTILE_OPERANDS96, SKIPTILE_D16(96), SKIPTILE_D16(112)
#define SKIPTILE_NAMES128 SKIPTILE_NAMES96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// d is 64 x n, in `count` registers a thread; o0 to o6 number the operands that follow them.
#define SKIPTILE_WGMMA(dtype, type, n, count, o0, o1, o2, o3, o4, o5, o6)                         \
  template <DType kType, bool kAccumulate> requires(kType == DType::dtype)                        \
  __device__ __forceinline__ void wgmma(float (&d)[count], uint64_t a, uint64_t b) {              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                  \
                 " {" SKIPTILE_NAMES##count "}, %" #o0 ", %" #o1 ", %" #o2 ", 1, 1, 0, 0;"        \
                 : SKIPTILE_OPERANDS##count : "l"(a), "l"(b), "n"(int{kAccumulate}));             \
  }                                                                                               \
  template <DType kType, bool kAccumulate, bool kTransposeB> requires(kType == DType::dtype)      \
  __device__ __forceinline__ void wgmma(float (&d)[count], const uint32_t* a, uint64_t b) {       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                  \
                 " {" SKIPTILE_NAMES##count "}, {%" #o0 ", %" #o1 ", %" #o2 ", %" #o3 "},"        \
                 " %" #o4 ", %" #o5 ", 1, 1, %" #o6 ";"                                           \
                 : SKIPTILE_OPERANDS##count                                                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAccumulate}),     \
                   "n"(int{kTransposeB}));                                                        \
  }
#define SKIPTILE_WGMMA_BOTH_TYPES(...) \
  SKIPTILE_WGMMA(kBFloat16, "bf16", __VA_ARGS__) SKIPTILE_WGMMA(kFloat16, "f16", __VA_ARGS__)

// wgmma(d, a, b) multiplies 64 x 16 by 16 x n. a is a descriptor or four registers. Rows of b in
// memory run along the 16, or with kTransposeB along n.
SKIPTILE_WGMMA_BOTH_TYPES(32, 16, 16, 17, 18, 19, 20, 21, 22)
SKIPTILE_WGMMA_BOTH_TYPES(64, 32, 32, 33, 34, 35, 36, 37, 38)
SKIPTILE_WGMMA_BOTH_TYPES(80, 40, 40, 41, 42, 43, 44, 45, 46)
SKIPTILE_WGMMA_BOTH_TYPES(96, 48, 48, 49, 50, 51, 52, 53, 54)
SKIPTILE_WGMMA_BOTH_TYPES(128, 64, 64, 65, 66, 67, 68, 69, 70)
SKIPTILE_WGMMA_BOTH_TYPES(192, 96, 96, 97, 98, 99, 100, 101, 102)
SKIPTILE_WGMMA_BOTH_TYPES(256, 128, 128, 129, 130, 131, 132, 133, 134)

#define SKIPTILE_OPERANDS36 SKIPTILE_OPERANDS32, SKIPTILE_D4(32)
#define SKIPTILE_NAMES36 SKIPTILE_NAMES32 ",%32,%33,%34,%35"
#define SKIPTILE_OPERANDS68 SKIPTILE_OPERANDS64, SKIPTILE_D4(64)
#define SKIPTILE_NAMES68 SKIPTILE_NAMES64 ",%64,%65,%66,%67"
#define SKIPTILE_I4(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define SKIPTILE_I16(i) SKIPTILE_I4(i), SKIPTILE_I4(i + 4), SKIPTILE_I4(i + 8), SKIPTILE_I4(i + 12)
#define SKIPTILE_INTEGERS32 SKIPTILE_I16(0), SKIPTILE_I16(16)
#define SKIPTILE_INTEGERS64 SKIPTILE_INTEGERS32, SKIPTILE_I16(32), SKIPTILE_I16(48)

#define SKIPTILE_INT8_WGMMA(n, count, o0, o1, o2)                                                 \
  template <bool kAccumulate>                                                                     \
  __device__ __forceinline__ void int8_wgmma(int (&d)[count], uint64_t a, uint64_t b) {           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8"                           \
                 " {" SKIPTILE_NAMES##count "}, %" #o0 ", %" #o1 ", %" #o2 ";"                    \
                 : SKIPTILE_INTEGERS##count : "l"(a), "l"(b), "n"(int{kAccumulate}));             \
  }
#define SKIPTILE_FLOAT8_WGMMA(n, count, o0, o1, o2, o3, o4, o5)                                   \
  template <bool kAccumulate>                                                                     \
  __device__ __forceinline__ void float8_wgmma(float (&d)[count], const uint32_t* a, uint64_t b) {\
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3"                       \
                 " {" SKIPTILE_NAMES##count "}, {%" #o0 ", %" #o1 ", %" #o2 ", %" #o3 "},"        \
                 " %" #o4 ", %" #o5 ", 1, 1;"                                                     \
                 : SKIPTILE_OPERANDS##count                                                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAccumulate}));    \
  }

// These multiply 64 x 32 by 32 x n. Rows of b in memory run along the 32.
SKIPTILE_INT8_WGMMA(64, 32, 32, 33, 34)
SKIPTILE_INT8_WGMMA(128, 64, 64, 65, 66)
SKIPTILE_FLOAT8_WGMMA(64, 32, 32, 33, 34, 35, 36, 37)
SKIPTILE_FLOAT8_WGMMA(72, 36, 36, 37, 38, 39, 40, 41)
SKIPTILE_FLOAT8_WGMMA(128, 64, 64, 65, 66, 67, 68, 69)
SKIPTILE_FLOAT8_WGMMA(136, 68, 68, 69, 70, 71, 72, 73)
// clang-format on

}  // namespace skiptile::ptx
