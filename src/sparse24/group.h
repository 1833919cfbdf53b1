// The rules for one group of four columns. V is an integer that holds one element's bits, or on the
// CPU a vector of them with a group in each lane; hence selects in place of branches.
#pragma once

#include "core/elements.h"

namespace skiptile::sparse24 {

inline constexpr int kUnusedNibble = 0xE;

template <class V>
struct Group {
  V column[4];
};

template <class V>
struct Kept {
  V low;
  V high;
  V nibble;
};

// How a dtype's bits tell zero, size and NaN.
struct Encoding {
  uint32_t magnitude_mask;  // all but a float's sign
  uint32_t first_nan;       // the least magnitude that is a NaN
  bool twos_complement;

  static Encoding of(DType dtype) {
    switch (dtype) {
      case DType::kFloat32:
        return {0x7fffffff, 0x7f800001, false};
      case DType::kBFloat16:
        return {0x7fff, 0x7f81, false};
      case DType::kFloat16:
        return {0x7fff, 0x7c01, false};
      case DType::kFloat8E4M3:
        return {0x7f, 0x7f, false};
      default:
        return {0xff, 0xff, true};
    }
  }
};

template <class V, class Bits>
SKIPTILE_HD constexpr V constant(uint32_t value) {
  return static_cast<V>(V{} + static_cast<Bits>(value));
}

// Orders elements by |w|, with every NaN equal and highest.
template <class Bits, class V>
SKIPTILE_HD V magnitude_rank(V bits, const Encoding& encoding) {
  if (sizeof(Bits) == 1 && encoding.twos_complement) {
    const V negated = -bits & constant<V, Bits>(0xff);
    return negated < bits ? negated : bits;
  }
  const V magnitude = bits & constant<V, Bits>(encoding.magnitude_mask);
  const V first_nan = constant<V, Bits>(encoding.first_nan);
  return magnitude < first_nan ? magnitude : first_nan;
}

// Orders fp32 scores, given as bits, with -0.0 equal to 0.0 and every NaN equal and highest.
template <class V>
SKIPTILE_HD V score_rank(V bits) {
  const V magnitude = bits & 0x7fffffffU;
  const V finite = bits == magnitude ? 0x80000000U + magnitude : 0x80000000U - magnitude;
  return magnitude > 0x7f800000U ? ~V{} : finite;
}

// Zeroes all but the two highest ranks. A tie goes to the lower column.
template <class V, class Rank>
SKIPTILE_HD Group<V> keep_top_two(const Group<V>& group, const Group<Rank>& ranks) {
  const auto& [a, b, c, d] = ranks.column;
  const auto ab = a >= b, ac = a >= c, ad = a >= d, bc = b >= c, bd = b >= d, cd = c >= d;
  const auto ba = a < b, ca = a < c, da = a < d, cb = b < c, db = b < d, dc = c < d;
  // A column stays if it beats two of the other three.
  return {{((ab & ac) | (ad & (ab | ac))) ? group.column[0] : V{},
           ((ba & bc) | (bd & (ba | bc))) ? group.column[1] : V{},
           ((ca & cb) | (cd & (ca | cb))) ? group.column[2] : V{},
           ((da & db) | (dc & (da | db))) ? group.column[3] : V{}}};
}

// True, or in a vector all ones, where a group has three or four non-zeros.
template <class Bits, class V>
SKIPTILE_HD constexpr auto is_too_dense(const Group<V>& group, const Encoding& encoding) {
  const V mask = constant<V, Bits>(encoding.magnitude_mask);
  const auto& [a, b, c, d] = group.column;
  const auto has_a = (a & mask) != 0, has_b = (b & mask) != 0;
  const auto has_c = (c & mask) != 0, has_d = (d & mask) != 0;
  return (has_a & has_b & (has_c | has_d)) | (has_c & has_d & (has_a | has_b));
}

template <class Bits, class V>
SKIPTILE_HD constexpr Kept<V> compress_group(const Group<V>& group, const Encoding& encoding) {
  const V mask = constant<V, Bits>(encoding.magnitude_mask);
  const auto& [a, b, c, d] = group.column;
  const auto has_a = (a & mask) != 0, has_b = (b & mask) != 0, has_c = (c & mask) != 0;
  const auto high_is_b = has_a & has_b;
  const auto high_is_c = (has_a | has_b) & has_c;
  const V low_column = has_a ? V{} : has_b ? constant<V, Bits>(1) : constant<V, Bits>(2);
  const V high_column = high_is_b   ? constant<V, Bits>(1 << 2)
                        : high_is_c ? constant<V, Bits>(2 << 2)
                                    : constant<V, Bits>(3 << 2);
  return {has_a   ? a
          : has_b ? b
                  : c,
          high_is_b   ? b
          : high_is_c ? c
                      : d,
          static_cast<V>(low_column | high_column)};
}

template <class V>
SKIPTILE_HD Group<V> expand_group(const Kept<V>& kept) {
  const V low = kept.nibble & 3;
  const V high = kept.nibble & 12;
  return {{low == 0 ? kept.low : V{},
           low == 1    ? kept.low
           : high == 4 ? kept.high
                       : V{},
           low == 2    ? kept.low
           : high == 8 ? kept.high
                       : V{},
           high == 12 ? kept.high : V{}}};
}

template <class V>
SKIPTILE_HD Group<V> mask_group(const Group<V>& group, V nibble) {
  const V low = nibble & 3;
  const V high = nibble & 12;
  return {{low == 0 ? group.column[0] : V{}, ((low == 1) | (high == 4)) ? group.column[1] : V{},
           ((low == 2) | (high == 8)) ? group.column[2] : V{}, high == 12 ? group.column[3] : V{}}};
}

// Bit 4g is set where nibble g of a word does not name two rising columns.
template <class V>
SKIPTILE_HD V bad_nibbles(V word) {
  const V difference = ((word & 0x33333333U) | 0x44444444U) - (word >> 2 & 0x33333333U);
  return difference >> 2 & 0x11111111U;
}

}  // namespace skiptile::sparse24
