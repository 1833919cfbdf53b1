// Aligned runs of elements that one instruction loads or stores.
#pragma once

#include "core/elements.h"

namespace skiptile::gpu {

template <class T, int kCount>
struct alignas(lesser<size_t>(sizeof(T) * kCount, 16)) Packet {
  T values[kCount];

  __device__ T& operator[](int index) { return values[index]; }
  __device__ const T& operator[](int index) const { return values[index]; }
};

// Two floats rounded to a 16-bit type, `low` first in memory.
template <DType kType>
__device__ __forceinline__ uint32_t pack_halves(float low, float high) {
  if constexpr (kType == DType::kBFloat16) {
    return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
  } else {
    return bits_as<uint32_t>(__floats2half2_rn(low, high));
  }
}

template <DType kType>
__device__ __forceinline__ float2 unpack_halves(uint32_t bits) {
  if constexpr (kType == DType::kBFloat16) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000U)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(bits));
  }
}

// with_half_type(), in a kernel.
template <class Body>
__device__ __forceinline__ void with_half_type(DType dtype, Body&& body) {
  if (dtype == DType::kBFloat16) {
    body(DTypeConstant<DType::kBFloat16>{});
  } else {
    body(DTypeConstant<DType::kFloat16>{});
  }
}

// For either 16-bit type, outside inner loops.
__device__ __forceinline__ float2 unpack_halves(DType dtype, uint32_t bits) {
  return dtype == DType::kBFloat16 ? unpack_halves<DType::kBFloat16>(bits)
                                   : unpack_halves<DType::kFloat16>(bits);
}

// The elements in 16 bytes.
template <DType kType>
inline constexpr int kPerVector = 16 / sizeof(Stored<kType>);

template <DType kType>
__device__ __forceinline__ void unpack_vector(uint4 vector, float* values) {
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    if constexpr (kType == DType::kFloat32) {
      values[word] = __uint_as_float(words[word]);
    } else {
      const float2 pair = unpack_halves<kType>(words[word]);
      values[2 * word] = pair.x;
      values[2 * word + 1] = pair.y;
    }
  }
}

template <DType kType>
__device__ __forceinline__ uint4 pack_vector(const float* values) {
  uint32_t words[4];
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    if constexpr (kType == DType::kFloat32) {
      words[word] = __float_as_uint(values[word]);
    } else {
      words[word] = pack_halves<kType>(values[2 * word], values[2 * word + 1]);
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

}  // namespace skiptile::gpu
