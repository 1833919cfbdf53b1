// Floats to and from words of four 8-bit elements.
#pragma once

#include "cuda/packet.cuh"

namespace skiptile::gpu {

// Byte kByte of each of four words.
template <int kByte>
__device__ __forceinline__ uint32_t gather_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  constexpr uint32_t kOfBoth = 0x40 + 0x11 * kByte;
  return __byte_perm(__byte_perm(a, b, kOfBoth), __byte_perm(c, d, kOfBoth), 0x5410);
}

// The products with `factor` must fit int8.
__device__ __forceinline__ uint32_t pack_int8(float4 values, float factor) {
  // Beside this, fp32's last place is worth one.
  const auto rounded = [&](float value) { return __float_as_uint(fmaf(value, factor, 0x1.8p23F)); };
  return gather_bytes<0>(rounded(values.x), rounded(values.y), rounded(values.z),
                         rounded(values.w));
}

__device__ __forceinline__ uint32_t pack_float8(float4 values, float factor) {
  const auto pair = [&](float low, float high) {
#if __CUDA_ARCH__ >= 890
    uint16_t bits;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(bits)
        : "f"(high * factor), "f"(low * factor));
    return uint32_t{bits};
#else
    return float_to_float8_e4m3(low * factor) | uint32_t{float_to_float8_e4m3(high * factor)} << 8;
#endif
  };
  return pair(values.x, values.y) | pair(values.z, values.w) << 16;
}

// The lower or the upper two of a word's e4m3 elements, as fp16.
__device__ __forceinline__ uint32_t float8_pair(uint32_t word, int index) {
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(word >> 16 * index)));
  return halves;
#else
  // The same fields as an fp16 whose exponent is 8 too low. NaN carries into the exponent's top.
  const uint32_t high = __byte_perm(word, 0, 0x1404 + 0x2020 * index);
  const uint32_t fields = high & 0x7f007f00;
  const uint32_t small = (high & 0x80008000) | (fields | ((fields + 0x01000100) & 0x80008000)) >> 1;
  return bits_as<uint32_t>(reinterpret_cast<const __half2&>(small) * __float2half2_rn(256));
#endif
}

// Eight e4m3 elements times `scale`, in a 16-bit type.
template <DType kType>
__device__ __forceinline__ uint4 widen_float8(uint2 bytes, float scale) {
  const auto pair = [&](uint32_t word, int index) {
    const float2 values = unpack_halves<DType::kFloat16>(float8_pair(word, index));
    return pack_halves<kType>(values.x * scale, values.y * scale);
  };
  return {pair(bytes.x, 0), pair(bytes.x, 1), pair(bytes.y, 0), pair(bytes.y, 1)};
}

__device__ __forceinline__ float largest_magnitude(float so_far, float4 values) {
  return fmaxf(fmaxf(fmaxf(so_far, fabsf(values.x)), fabsf(values.y)),
               fmaxf(fabsf(values.z), fabsf(values.w)));
}

}  // namespace skiptile::gpu
