// Reads and writes single elements whose dtype is known only at run time.
#pragma once

#include <type_traits>

#include "core/portable.h"
#include "skiptile/tensor.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace skiptile {

// How an element is stored: 16-bit floats as their bits.
template <DType kType>
using Stored = std::conditional_t<kType == DType::kFloat32, float, uint16_t>;

SKIPTILE_HD float bfloat16_to_float(uint16_t bits) { return bits_as<float>(uint32_t{bits} << 16); }

SKIPTILE_HD uint16_t float_to_bfloat16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const auto bits = bits_as<uint32_t>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

SKIPTILE_HD float float16_to_float(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t magnitude = bits & 0x7fffU;
  const auto subnormal = bits_as<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const uint32_t rebiased = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224U : 112U) << 23);
  return bits_as<float>((magnitude < 0x400 ? subnormal : rebiased) | (bits & 0x8000U) << 16);
#endif
}

SKIPTILE_HD uint16_t float_to_float16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const auto bits = bits_as<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  // Beside 0.5, fp32's last place is worth 2^-24, so the sum is the rounded subnormal.
  const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(magnitude) + 0.5F) - 0x3f000000U;
  const uint32_t normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const uint32_t finite = magnitude < (113U << 23) ? subnormal : lesser(normal, 0x7c00U);
  return (magnitude > 0x7f800000U ? 0x7e00U : finite) | (bits >> 16 & 0x8000U);
#endif
}

SKIPTILE_HD float float8_e4m3_to_float(uint8_t bits) {
  if ((bits & 0x7f) == 0x7f) return bits_as<float>(0x7fc00000U);
  // The same fields as an fp16 whose exponent is 8 too low.
  return float16_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.0F;
}

inline constexpr float kLargestFloat8 = 448;

// To the nearest. What is too large becomes the largest, as caches store it.
SKIPTILE_HD uint8_t float_to_float8_e4m3(float value) {
  const auto bits = bits_as<uint32_t>(value);
  const uint32_t magnitude = lesser(bits & 0x7fffffffU, bits_as<uint32_t>(float{kLargestFloat8}));
  // Beside 2^14, fp32's last place is worth 2^-9, so the sum is the rounded subnormal.
  const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(magnitude) + 0x1p14F) & 0xf;
  const uint32_t normal = (magnitude - (120U << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
  const uint32_t finite = magnitude < (121U << 23) ? subnormal : normal;
  return (value != value ? 0x7fU : finite) | (bits >> 24 & 0x80U);
}

SKIPTILE_HD float load_float(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::kFloat32:
      return static_cast<const float*>(data)[index];
    case DType::kBFloat16:
      return bfloat16_to_float(static_cast<const uint16_t*>(data)[index]);
    case DType::kFloat16:
      return float16_to_float(static_cast<const uint16_t*>(data)[index]);
    case DType::kFloat8E4M3:
      return float8_e4m3_to_float(static_cast<const uint8_t*>(data)[index]);
    default:
      return static_cast<const int8_t*>(data)[index];
  }
}

SKIPTILE_HD void store_float(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] =
        dtype == DType::kBFloat16 ? float_to_bfloat16(value) : float_to_float16(value);
  }
}

// An int32, int64 or one-byte tensor, as a kernel reads it. Null stands for an absent argument.
struct IndexView {
  const void* data = nullptr;
  int bytes = 4;
  int64_t strides[4] = {};  // in bytes

  IndexView() = default;
  explicit IndexView(const Tensor& tensor) : data(tensor.data), bytes(size_of(tensor.dtype)) {
    for (int dim = 0; dim < tensor.rank; ++dim) strides[dim] = tensor.strides[dim] * bytes;
  }

  SKIPTILE_HD bool present() const { return data != nullptr; }
  SKIPTILE_HD const char* address(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return static_cast<const char*>(data) +
           (i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3]);
  }
  SKIPTILE_HD int64_t operator()(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    const void* at = address(i, j, k, l);
    if (bytes == 8) return *static_cast<const int64_t*>(at);
    if (bytes == 4) return *static_cast<const int32_t*>(at);
    return *static_cast<const uint8_t*>(at);
  }
  // For int32 and int64 alone. It has no branch, so a GPU can keep several such reads in flight.
  SKIPTILE_HD int64_t index(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    const char* at = address(i, j, k, l);
#ifdef __CUDA_ARCH__
    const int32_t low = *reinterpret_cast<const int32_t*>(at);
    const int32_t high = *reinterpret_cast<const int32_t*>(at + (bytes - 4));
    return int64_t{bytes == 8 ? high : low >> 31} << 32 | static_cast<uint32_t>(low);
#else
    return bytes == 8 ? *reinterpret_cast<const int64_t*>(at)
                      : *reinterpret_cast<const int32_t*>(at);
#endif
  }
};

template <DType kType>
using DTypeConstant = std::integral_constant<DType, kType>;

// Calls body(DTypeConstant) for bf16 or fp16.
template <class Body>
void with_half_type(DType dtype, Body&& body) {
  if (dtype == DType::kBFloat16) {
    body(DTypeConstant<DType::kBFloat16>{});
  } else {
    body(DTypeConstant<DType::kFloat16>{});
  }
}

// Calls body(DTypeConstant) for fp32, bf16 or fp16.
template <class Body>
void with_float_type(DType dtype, Body&& body) {
  if (dtype == DType::kFloat32) {
    body(DTypeConstant<DType::kFloat32>{});
  } else {
    with_half_type(dtype, body);
  }
}

// Calls body(std::bool_constant).
template <class Body>
void with_bool(bool value, Body&& body) {
  if (value) {
    body(std::true_type{});
  } else {
    body(std::false_type{});
  }
}

}  // namespace skiptile
