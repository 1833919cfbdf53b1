// Matrix products of bf16 with fp32 sums, by AVX512-BF16 or by AMX. Both take their operands in
// pairs of neighbours along the sum, a pair to a word, and both read subnormals as zero.
//
// The instructions are written as assembly, so that the AVX-512 objects can hold them without flags
// that would let the compiler use them elsewhere. Besides, GCC 12's tile intrinsics do not declare
// all the memory that they read.
#pragma once

#include "cpu/simd.h"

namespace skiptile::cpu {
inline namespace SKIPTILE_ISA {

inline constexpr int kPanelVectors = 2;
inline constexpr int kPanelRows = kPanelVectors * kLanes;
inline constexpr int kPanelPairs = kLanes;

using PairColumn = Column<uint32_t, kPanelVectors>;
using SumColumn = Column<float, kPanelVectors>;

// A piece of a left operand.
struct Panel {
  Column<uint32_t, 1> rows[kPanelRows];
};

// A left operand, whose panels lie in the order in which a product reads them.
template <int kMostElements>
class Panels {
 public:
  // The caller then sets whole panels, with zeros after the last pair.
  void reshape(int rows, int pairs) {
    rows_ = rows;
    pairs_ = pairs;
  }
  int rows() const { return rows_; }
  int pairs() const { return pairs_; }

  SKIPTILE_HD Panel& panel(int row, int pair) { return panels_[index_of(row, pair)]; }
  SKIPTILE_HD const Panel& panel(int row, int pair) const { return panels_[index_of(row, pair)]; }

 private:
  SKIPTILE_HD int index_of(int row, int pair) const {
    return row / kPanelRows * ceil_div(pairs_, kPanelPairs) + pair / kPanelPairs;
  }

  int rows_;
  int pairs_;
  Panel panels_[kMostElements / (2 * kPanelRows * kPanelPairs)];
};

enum class Sums { kReplace, kAdd };

// A unit's multiply() gives sums[row] the sum over `pair` of left(row, pair) . right[pair]. It may
// go on to the end of a panel in both directions, and it calls `meanwhile` once for each panel.
// A thread holds a unit while it multiplies.
class VectorUnit {
 public:
  template <Sums kSums, class Left, class Meanwhile>
  static void multiply(const Left& left, const PairColumn* right, SumColumn* sums,
                       const Meanwhile& meanwhile) {
    for (int row = 0; row < left.rows(); row += kRowsAtOnce) {
      Floats held[kRowsAtOnce][kPanelVectors];
      each([&](int at, int part) {
        held[at][part] = kSums == Sums::kAdd ? sums[row + at][part] : Floats{};
      });
      for (int first = 0; first < left.pairs(); first += kPanelPairs) {
        const auto* rows = left.panel(row, first).rows + row % kPanelRows;
        if (row % kPanelRows == 0) meanwhile();
        const int64_t pairs = lesser(kPanelPairs, left.pairs() - first);
        for (int64_t pair = 0; pair < pairs; ++pair) {
          each([&](int at, int part) {
            held[at][part] = add_products(held[at][part], broadcast<Words>(rows[at].lanes[pair]),
                                          right[first + pair][part]);
          });
        }
      }
      each([&](int at, int part) { sums[row + at].set(part, held[at][part]); });
    }
  }

 private:
  static constexpr int kRowsAtOnce = 8;

  template <class Body>
  SKIPTILE_HD static void each(const Body& body) {
#pragma GCC unroll 8
    for (int at = 0; at < kRowsAtOnce; ++at) {
#pragma GCC unroll 2
      for (int part = 0; part < kPanelVectors; ++part) body(at, part);
    }
  }

  SKIPTILE_HD static Floats add_products(Floats sums, Words a, Words b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};

// Tiles 0 to 3 hold two by two sums, 4 and 5 a panel, and 6 and 7 the right operand.
class TileUnit {
 public:
  TileUnit() {
    struct alignas(64) {
      uint8_t palette = 1;
      uint8_t reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } const shapes;
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  // Tiles in use would make every switch of threads save them.
  ~TileUnit() { asm volatile("tilerelease"); }
  TileUnit(const TileUnit&) = delete;
  TileUnit& operator=(const TileUnit&) = delete;

  template <Sums kSums, class Left, class Meanwhile>
  static void multiply(const Left& left, const PairColumn* right, SumColumn* sums,
                       const Meanwhile& meanwhile) {
    for (int row = 0; row < left.rows(); row += kPanelRows) {
      SumColumn* upper = sums + row;
      SumColumn* lower = upper + kLanes;
      begin<0, kSums>(upper, 0);
      begin<1, kSums>(upper, 1);
      begin<2, kSums>(lower, 0);
      begin<3, kSums>(lower, 1);
      for (int pair = 0; pair < left.pairs(); pair += kPanelPairs) {
        const Panel& panel = left.panel(row, pair);
        load<4>(panel.rows, 0);
        load<6>(right + pair, 0);
        add_product<0, 4, 6>();
        load<7>(right + pair, 1);
        add_product<1, 4, 7>();
        load<5>(panel.rows + kLanes, 0);
        add_product<2, 5, 6>();
        add_product<3, 5, 7>();
        meanwhile();
      }
      store<0>(upper, 0);
      store<1>(upper, 1);
      store<2>(lower, 0);
      store<3>(lower, 1);
    }
  }

 private:
  // A tile is vector `part` of 16 columns.
  template <int kTile, class Columns>
  SKIPTILE_HD static void load(const Columns* columns, int64_t part) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(columns->lanes + part * kLanes), "r"(sizeof(Columns)), "i"(kTile)
                 : "memory");
  }

  template <int kTile>
  SKIPTILE_HD static void store(SumColumn* columns, int64_t part) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(columns->lanes + part * kLanes), "r"(sizeof(SumColumn)), "i"(kTile)
                 : "memory");
  }

  template <int kTile, Sums kSums>
  SKIPTILE_HD static void begin(const SumColumn* columns, int part) {
    if constexpr (kSums == Sums::kAdd) {
      load<kTile>(columns, part);
    } else {
      asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
    }
  }

  template <int kSum, int kLeft, int kRight>
  SKIPTILE_HD static void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kLeft), "i"(kRight));
  }
};

// 2^x for x up to 0, to 4e-6, in half the instructions of exp2(), whose ends it shares.
SKIPTILE_HD Floats rough_exp2(Floats x) {
  x = x < -100.0F ? broadcast<Floats>(-kInfinity) : x;
  Floats fraction;  // above the floor of x, and 0 for an infinity
  asm("vreduceps $9, %1, %0" : "=v"(fraction) : "v"(x));
  Floats power = fraction * 1.3426684e-2F + 5.2242474e-2F;
  power = power * fraction + 2.4128021e-1F;
  power = power * fraction + 6.9304484e-1F;
  power = power * fraction + 1.0F;
  asm("vscalefps %1, %0, %0" : "+v"(power) : "v"(x));
  return power;
}

// Rounds finite values to bf16, ties away from zero.
SKIPTILE_HD Words round_to_pairs(Floats even, Floats odd) {
  return (bits_as<Words>(even) + 0x8000) >> 16 | ((bits_as<Words>(odd) + 0x8000) & 0xffff0000U);
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::cpu
