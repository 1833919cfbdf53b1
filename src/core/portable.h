// Arithmetic that both back ends call.
#pragma once

#include <cstdint>
#include <cstring>

// Always inlined: an out-of-line copy from an AVX-512 object could be linked in for every caller.
#ifdef __CUDACC__
#define SKIPTILE_HD __host__ __device__ __forceinline__
#else
#define SKIPTILE_HD [[gnu::always_inline]] inline
#endif

#ifdef __CUDA_ARCH__
#define SKIPTILE_UNROLL _Pragma("unroll")
#else
#define SKIPTILE_UNROLL
#endif

namespace skiptile {

template <class T>
SKIPTILE_HD constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SKIPTILE_HD constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
SKIPTILE_HD constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T, class U>
SKIPTILE_HD constexpr T ceil_div(T value, U divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <class T, class U>
SKIPTILE_HD constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * static_cast<T>(multiple);
}

template <class To, class From>
SKIPTILE_HD To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

SKIPTILE_HD int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

SKIPTILE_HD int count_wide_bits(uint64_t bits) {
  return count_bits(static_cast<uint32_t>(bits)) + count_bits(static_cast<uint32_t>(bits >> 32));
}

SKIPTILE_HD float max_keeping_nan(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return b > a || b != b ? b : a;
#endif
}

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr int64_t kMaxInt32 = 0x7fffffff;

// Division by a multiplication and a shift, for dividends and divisors below 2^31.
class Divisor {
 public:
  struct Result {
    int quotient;
    int remainder;
  };

  Divisor() = default;
  // Zero is taken as one, which serves the empty ranges that it comes from.
  SKIPTILE_HD explicit Divisor(int64_t value) : value_(greater(static_cast<int>(value), 1)) {
    while ((int64_t{1} << shift_) < value_) ++shift_;
    multiplier_ = static_cast<uint32_t>((uint64_t{1} << (31 + shift_)) / value_ + 1);
  }

  SKIPTILE_HD int value() const { return value_; }
  SKIPTILE_HD int quotient(int dividend) const {
    const uint64_t product = uint64_t{static_cast<uint32_t>(dividend) << 1} * multiplier_;
    return static_cast<int>(static_cast<uint32_t>(product >> 32) >> shift_);
  }
  SKIPTILE_HD Result divide(int dividend) const {
    const int whole = quotient(dividend);
    return {whole, dividend - whole * value_};
  }

 private:
  int value_ = 1;
  uint32_t multiplier_ = 0x80000001;
  int shift_ = 0;
};

}  // namespace skiptile
