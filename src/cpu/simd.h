// Vectors of the width of the instruction set being compiled. Only *_cpu.cpp files include this;
// the build compiles each of them once for each set, and names the set in SKIPTILE_ISA.
#pragma once

#include <utility>

#include "core/isa.h"
#include "core/portable.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace skiptile::cpu {
inline namespace SKIPTILE_ISA {

inline constexpr Isa kIsa = Isa::SKIPTILE_ISA_VALUE;
inline constexpr int kVectorBytes = kIsa == Isa::kAvx512 ? 64 : kIsa == Isa::kAvx2 ? 32 : 16;

template <class T>
inline constexpr int kLanesOf = kVectorBytes / sizeof(T);
inline constexpr int kLanes = kLanesOf<float>;

template <class T, int kCount>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};

template <class T, int kCount = kLanesOf<T>>
using Vector = typename VectorOf<T, kCount>::Type;
using Floats = Vector<float>;
using Words = Vector<uint32_t>;

template <class V>
inline constexpr int kCountOf = sizeof(V) / sizeof(std::declval<V>()[0]);

template <class V>
SKIPTILE_HD V load(const void* address) {
  V vector;
  memcpy(&vector, address, sizeof(V));
  return vector;
}

template <class V>
SKIPTILE_HD void store(void* address, V vector) {
  memcpy(address, &vector, sizeof(V));
}

// Subtracting zero keeps -0.0, so the compiler folds it away.
template <class V, class T>
SKIPTILE_HD V broadcast(T value) {
  return value - V{};
}

// Lane i of the result is lane kIndex[i] of a followed by b.
template <int... kIndex, class V>
SKIPTILE_HD V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){kIndex...});
#endif
}

template <class V>
struct Two {
  V first;
  V second;
};

// The even and the odd lanes of a followed by b.
template <class V>
SKIPTILE_HD Two<V> deinterleave(V a, V b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Two<V>{shuffle<(2 * kLane)...>(a, b), shuffle<(2 * kLane + 1)...>(a, b)};
  }
  (std::make_integer_sequence<int, kCountOf<V>>{});
}

// The inverse of deinterleave().
template <class V>
SKIPTILE_HD Two<V> interleave(V even, V odd) {
  constexpr int kCount = kCountOf<V>;
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Two<V>{shuffle<(kLane / 2 + kLane % 2 * kCount)...>(even, odd),
                  shuffle<(kCount / 2 + kLane / 2 + kLane % 2 * kCount)...>(even, odd)};
  }
  (std::make_integer_sequence<int, kCount>{});
}

// Exchanges the rows and columns of a square.
SKIPTILE_HD void transpose(Words (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Two<Words> mixed[kLanes / 2];
    for (int at = 0; at < kLanes / 2; ++at) mixed[at] = interleave(rows[at], rows[at + kLanes / 2]);
    for (int64_t at = 0; at < kLanes / 2; ++at) {
      rows[2 * at] = mixed[at].first;
      rows[2 * at + 1] = mixed[at].second;
    }
  }
}

// A few vectors side by side, whose lanes can be reached one by one too.
template <class T, int kVectors>
struct alignas(kVectorBytes) Column {
  T lanes[kVectors * kLanesOf<T>];

  SKIPTILE_HD Vector<T> operator[](int64_t part) const {
    return load<Vector<T>>(lanes + part * kLanesOf<T>);
  }
  SKIPTILE_HD void set(int64_t part, Vector<T> value) { store(lanes + part * kLanesOf<T>, value); }
};

// Whether any bit is set.
template <class V>
SKIPTILE_HD bool any(V vector) {
  const auto words = bits_as<Vector<uint64_t, sizeof(V) / 8>>(vector);
  uint64_t all = 0;
  for (size_t index = 0; index < sizeof(V) / 8; ++index) all |= words[index];
  return all != 0;
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::cpu
