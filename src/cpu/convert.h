// Vectors of fp32 to and from the stored float types.
#pragma once

#include "core/elements.h"
#include "cpu/simd.h"

namespace skiptile::cpu {
inline namespace SKIPTILE_ISA {

using Halves = Vector<uint16_t, kLanes>;

// GCC 12 splits __builtin_convertvector into half-width steps, hence the intrinsics.
SKIPTILE_HD Words widen(Halves halves) {
#if defined(__AVX512F__)
  return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(-1, bits_as<__m256i>(halves)));
#elif defined(__AVX2__)
  return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

// Each word must fit 16 bits.
SKIPTILE_HD Halves narrow(Words words) {
#if defined(__AVX512F__)
  return bits_as<Halves>(_mm512_maskz_cvtepi32_epi16(-1, bits_as<__m512i>(words)));
#elif defined(__AVX2__)
  const auto whole = bits_as<__m256i>(words);
  return bits_as<Halves>(
      _mm_packus_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
#else
  return __builtin_convertvector(words, Halves);
#endif
}

// The nearest bf16, in the upper half of each word.
SKIPTILE_HD Words round_to_bfloat16(Floats values) {
  const auto bits = bits_as<Words>(values);
  // NOLINTNEXTLINE(misc-redundant-expression): true for NaN alone
  return (bits + 0x7fff + (bits >> 16 & 1)) | bits_as<Words>(values != values);
}

template <DType kType>
SKIPTILE_HD Floats load_floats(const Stored<kType>* address) {
  if constexpr (kType == DType::kFloat32) {
    return load<Floats>(address);
  } else if constexpr (kType == DType::kBFloat16) {
    return bits_as<Floats>(widen(load<Halves>(address)) << 16);
  } else {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(-1, load<__m256i>(address));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(address));
#else
    Floats values;
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = float16_to_float(address[lane]);
    return values;
#endif
  }
}

template <DType kType>
SKIPTILE_HD void store_floats(Stored<kType>* address, Floats values) {
  if constexpr (kType == DType::kFloat32) {
    store(address, values);
  } else if constexpr (kType == DType::kBFloat16) {
    store(address, narrow(round_to_bfloat16(values) >> 16));
  } else {
#if defined(__AVX512F__)
    store(address, _mm512_maskz_cvtps_ph(-1, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    store(address, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
    for (int lane = 0; lane < kLanes; ++lane) address[lane] = float_to_float16(values[lane]);
#endif
  }
}

// The even and the odd ones of 2 * kLanes elements. For bf16 that takes no shuffle.
template <DType kType>
SKIPTILE_HD Two<Floats> load_pairs(const Stored<kType>* address) {
  if constexpr (kType == DType::kBFloat16) {
    const auto pairs = load<Words>(address);
    return {bits_as<Floats>(pairs << 16), bits_as<Floats>(pairs & 0xffff0000U)};
  } else {
    return deinterleave(load_floats<kType>(address), load_floats<kType>(address + kLanes));
  }
}

template <DType kType>
SKIPTILE_HD void store_pairs(Stored<kType>* address, Floats even, Floats odd) {
  if constexpr (kType == DType::kBFloat16) {
    store(address, round_to_bfloat16(even) >> 16 | (round_to_bfloat16(odd) & 0xffff0000U));
  } else {
    const auto [low, high] = interleave(even, odd);
    store_floats<kType>(address, low);
    store_floats<kType>(address + kLanes, high);
  }
}

// The same fields as an fp16 whose exponent is 8 too low.
SKIPTILE_HD Floats load_float8s(const uint8_t* address) {
  uint16_t halves[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint16_t fields = address[lane] & 0x7f;
    halves[lane] = (address[lane] & 0x80) << 8 | (fields == 0x7f ? 0x7e00 : fields << 7);
  }
  return load_floats<DType::kFloat16>(halves) * 256.0F;
}

// Widens the `count` elements data[first], data[first + stride], ... of a float type or int8.
inline void read_floats(const void* data, DType dtype, int64_t first, int64_t stride, int64_t count,
                        float* out) {
  int64_t done = 0;
  if (stride == 1 && dtype == DType::kFloat8E4M3) {
    for (; done + kLanes <= count; done += kLanes) {
      store(out + done, load_float8s(static_cast<const uint8_t*>(data) + first + done));
    }
  } else if (stride == 1 && dtype != DType::kInt8) {
    with_float_type(dtype, [&](auto type) {
      for (; done + kLanes <= count; done += kLanes) {
        store(out + done, load_floats<type>(static_cast<const Stored<type>*>(data) + first + done));
      }
    });
  }
  for (; done < count; ++done) out[done] = load_float(data, dtype, first + done * stride);
}

inline bool is_finite(const float* values, int count) {
  uint32_t largest = 0;
  for (int at = 0; at < count; ++at) largest = greater(largest, bits_as<uint32_t>(values[at]) << 1);
  return largest < bits_as<uint32_t>(kInfinity) << 1;
}

// Rounds `count` values into data[first], data[first + stride], ...
inline void write_floats(const float* values, int64_t count, void* data, DType dtype, int64_t first,
                         int64_t stride) {
  int64_t done = 0;
  if (stride == 1) {
    with_float_type(dtype, [&](auto type) {
      for (; done + kLanes <= count; done += kLanes) {
        store_floats<type>(static_cast<Stored<type>*>(data) + first + done,
                           load<Floats>(values + done));
      }
    });
  }
  for (; done < count; ++done) store_float(data, dtype, first + done * stride, values[done]);
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::cpu
