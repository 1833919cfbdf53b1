#include "skiptile/sparse24.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "sparse24/matrix.h"
#include "support.h"

namespace skiptile::test {
namespace {

using sparse24::Encoding;
using Group = sparse24::Group<uint32_t>;

constexpr uint32_t kNibbles[] = {0x4, 0x8, 0x9, 0xC, 0xD, 0xE};

// The nibble for a pattern of non-zeros, in which column c is bit c.
uint32_t nibble_for(uint32_t pattern) {
  for (const uint32_t filler : {8U, 4U}) pattern |= std::popcount(pattern) < 2 ? filler : 0;
  return std::countr_zero(pattern) | (std::bit_width(pattern) - 1) << 2;
}

bool keeps(uint32_t nibble, int64_t column) { return column == nibble % 4 || column == nibble / 4; }

// Whether fewer than two of a group's columns beat this one.
bool survives(const std::function<double(int64_t)>& rank, int64_t column) {
  int better = 0;
  for (int64_t other = column / 4 * 4; other < column / 4 * 4 + 4; ++other) {
    if (rank(other) > rank(column) || (rank(other) == rank(column) && other < column)) ++better;
  }
  return better < 2;
}

TEST(Group, CompressesEveryPattern) {
  const Encoding encoding = Encoding::of(DType::kBFloat16);
  for (const uint32_t zero : {0x0000, 0x8000}) {
    for (uint32_t pattern = 0; pattern < 16; ++pattern) {
      SCOPED_TRACE(pattern);
      Group group{};
      for (uint32_t c = 0; c < 4; ++c) group.column[c] = (pattern >> c & 1) != 0 ? c + 1 : zero;
      const bool too_dense = std::popcount(pattern) > 2;
      EXPECT_EQ(sparse24::is_too_dense<uint16_t>(group, encoding) != 0, too_dense);
      if (too_dense) continue;
      const auto kept = sparse24::compress_group<uint16_t>(group, encoding);
      ASSERT_EQ(kept.nibble, nibble_for(pattern));
      EXPECT_EQ(kept.low, group.column[kept.nibble % 4]);
      EXPECT_EQ(kept.high, group.column[kept.nibble / 4]);
    }
  }
}

TEST(Group, ExpandsAndMasksByEveryNibble) {
  for (const uint32_t nibble : kNibbles) {
    const Group masked = sparse24::mask_group(Group{{1, 2, 3, 4}}, nibble);
    const Group expanded =
        sparse24::expand_group<uint32_t>({nibble % 4 + 1, nibble / 4 + 1, nibble});
    for (uint32_t column = 0; column < 4; ++column) {
      EXPECT_EQ(masked.column[column], keeps(nibble, column) ? column + 1 : 0) << nibble;
      EXPECT_EQ(expanded.column[column], masked.column[column]) << nibble;
    }
  }
}

TEST(Group, FindsEveryBadNibbleAtEveryPlace) {
  for (uint32_t nibble = 0; nibble < 16; ++nibble) {
    const bool good = std::ranges::count(kNibbles, nibble) != 0;
    for (int shift = 0; shift < 32; shift += 4) {
      const uint32_t word = (0xE4D8C9E4U & ~(0xFU << shift)) | nibble << shift;
      EXPECT_EQ(sparse24::bad_nibbles(word), good ? 0 : 1U << shift) << word;
    }
  }
}

TEST(Group, KeepsTheTopTwoOfEveryRanking) {
  for (uint32_t code = 0; code < 256; ++code) {
    const Group ranks{{code % 4, code / 4 % 4, code / 16 % 4, code / 64}};
    const Group kept = sparse24::keep_top_two(Group{{1, 1, 1, 1}}, ranks);
    for (int column = 0; column < 4; ++column) {
      const bool expected = survives([&](int64_t at) { return ranks.column[at]; }, column);
      EXPECT_EQ(kept.column[column] != 0, expected) << code;
    }
  }
}

TEST(Group, RanksScoresWithNanHighest) {
  const auto rank = [](float score) { return sparse24::score_rank(bits_as<uint32_t>(score)); };
  const float rising[] = {-kInfinity, -1, -0x1p-149F, 0, 0x1p-149F, 1, kInfinity, NAN};
  for (size_t at = 1; at < std::size(rising); ++at)
    EXPECT_LT(rank(rising[at - 1]), rank(rising[at]));
  EXPECT_EQ(rank(-0.0F), rank(0.0F));
  EXPECT_EQ(rank(-NAN), rank(NAN));
}

TEST(Group, RanksEveryInt8ByItsSize) {
  for (int value = -128; value < 128; ++value) {
    const uint32_t bits = static_cast<uint8_t>(value);
    EXPECT_EQ(sparse24::magnitude_rank<uint8_t>(bits, Encoding::of(DType::kInt8)), std::abs(value));
  }
}

SKIPTILE_SUITE_ON_EVERY_ISA(Sparse24);

// A random weight [2, rows, columns] in each of its forms.
struct Weight {
  Array dense;
  Array pruned;
  Array values;
  Array meta;

  Weight(DType dtype, int64_t rows, int64_t columns, Order order = Order::kRowMajor)
      : dense(dtype, {2, rows, columns}, order),
        pruned(dtype, {2, rows, columns}, order),
        values(dtype, {2, rows, columns / 2}, order),
        meta(DType::kUInt32, {2, rows, ceil_div(columns, 32)}, order) {
    fill(dense, [](const Index&) { return random_integer(0, 1) * random_integer(-4, 4); });
    sparse24::prune({}, dense, std::nullopt, pruned);
    sparse24::compress({}, pruned, values, meta);
  }

  // The nibble that the format prescribes; groups past the row's end count as zeros.
  uint32_t nibble(const Index& row, int64_t group) const {
    uint32_t pattern = 0;
    for (int c = 0; c < 4 && 4 * group < pruned.size(2); ++c) {
      if (get(pruned, {row[0], row[1], 4 * group + c}) != 0) pattern |= 1U << c;
    }
    return nibble_for(pattern);
  }
};

void for_each_weight(const std::function<void(const Weight&, Order)>& body) {
  for (const DType dtype : sparse24::kWeightTypes) {
    for (const Order order : kAllOrders) {
      for (const int64_t columns : {0, 4, 36, 256, 300}) {
        SCOPED_TRACE(to_text(dtype) + ", " + to_text(columns) + " columns");
        body(Weight(dtype, 2, columns, order), order);
      }
    }
  }
}

testing::AssertionResult is_pruned(const Tensor& out, const Tensor& weight,
                                   const std::function<double(const Index&)>& rank) {
  return holds(out, [&](const Index& at) {
    const auto rank_in_row = [&](int64_t column) { return rank({at[0], at[1], column}); };
    return survives(rank_in_row, at[2]) ? get(weight, at) : 0;
  });
}

TEST_P(Sparse24, PrunesBySizeOrByScores) {
  for_each_weight([](const Weight& weight, Order order) {
    EXPECT_TRUE(is_pruned(weight.pruned, weight.dense,
                          [&](const Index& at) { return std::abs(get(weight.dense, at)); }));
    const Array scores(kFloats[random_integer(0, 2)], {2, 2, weight.dense.size(2)}, order);
    fill_with_integers(scores, -2, 2);
    sparse24::prune({}, weight.dense, scores, weight.pruned);
    EXPECT_TRUE(
        is_pruned(weight.pruned, weight.dense, [&](const Index& at) { return get(scores, at); }));
  });
}

TEST_P(Sparse24, CompressesDecompressesAndMasks) {
  for_each_weight([](const Weight& weight, Order order) {
    EXPECT_TRUE(holds(weight.meta, [&](const Index& at) {
      uint32_t word = 0;
      for (int group = 0; group < 8; ++group) {
        word |= weight.nibble(at, 8 * at[2] + group) << 4 * group;
      }
      return word;
    }));
    EXPECT_TRUE(holds(weight.values, [&](const Index& at) {
      const uint32_t column = weight.nibble(at, at[2] / 2) >> at[2] % 2 * 2 & 3;
      return get(weight.pruned, {at[0], at[1], at[2] / 2 * 4 + column});
    }));

    const Array out(weight.dense.dtype, {2, 2, weight.dense.size(2)}, order);
    sparse24::decompress({}, weight.values, weight.meta, out);
    EXPECT_EQ(out.bytes(), weight.pruned.bytes());

    fill_with_integers(out, 3, 3);
    sparse24::mask({}, out, weight.meta);
    EXPECT_TRUE(holds(out, [&](const Index& at) {
      return keeps(weight.nibble(at, at[2] / 4), at[2] % 4) ? 3 : 0;
    }));
  });
}

void expect_product(const Weight& weight, int64_t b_rows, Order order) {
  const DType dtype = weight.dense.dtype;
  const int64_t columns = weight.dense.size(2);
  const Array b(dtype, {2, b_rows, columns}, order);
  const Array d(dtype == DType::kInt8 ? DType::kInt32 : DType::kFloat32,
                {2, weight.dense.size(1), b_rows}, order);
  fill_with_integers(b, -4, 4);
  fill_with_integers(d, -9, 9);
  const Array before = copy_of(d);
  sparse24::add_product({}, d, weight.values, weight.meta, b);
  EXPECT_TRUE(holds(d, [&](const Index& at) {
    double sum = get(before, at);
    for (int64_t k = 0; k < columns; ++k) {
      sum += get(weight.pruned, {at[0], at[1], k}) * get(b, {at[0], at[2], k});
    }
    return sum;
  }));
}

TEST_P(Sparse24, AddsANarrowProduct) {
  for_each_weight([](const Weight& weight, Order order) { expect_product(weight, 3, order); });
}

TEST_P(Sparse24, AddsAProductOfSeveralTiles) {
  for (const DType dtype : {DType::kBFloat16, DType::kInt8}) {
    expect_product(Weight(dtype, 2, 68), 131, Order::kRowMajor);
    expect_product(Weight(dtype, 515, 4), 1, Order::kRowMajor);
  }
}

TEST_P(Sparse24, NamesTheFirstDenseGroupOnSeveralThreads) {
  const Weight weight(DType::kFloat32, 40, 516);
  const auto untouched = weight.values.bytes();
  fill_with_integers(weight.pruned.slice(1, 37, 39).slice(2, 512, 515), 1, 4);
  EXPECT_TRUE(refuses("row 37, column 512 of matrix 0",
                      [&] { sparse24::compress({}, weight.pruned, weight.values, weight.meta); }));
  EXPECT_EQ(weight.values.bytes(), untouched);
}

TEST_P(Sparse24, RefusesBeforeWriting) {
  const Weight weight(DType::kFloat16, 2, 8);
  const Array d(DType::kFloat32, {2, 2, 2});
  const auto untouched = weight.dense.bytes();
  set(weight.meta, {1, 1, 0}, 0xEEEEEE5E);
  const std::string bad_nibble = "nibble 5 at row 1, column 4 of matrix 1";
  EXPECT_TRUE(refuses(bad_nibble, [&] { sparse24::mask({}, weight.dense, weight.meta); }));
  EXPECT_TRUE(refuses(bad_nibble,
                      [&] { sparse24::decompress({}, weight.values, weight.meta, weight.dense); }));
  EXPECT_TRUE(refuses(
      bad_nibble, [&] { sparse24::add_product({}, d, weight.values, weight.meta, weight.dense); }));
  EXPECT_TRUE(refuses("multiple of 4",
                      [&] { sparse24::mask({}, weight.dense.slice(2, 0, 6), weight.meta); }));
  EXPECT_TRUE(refuses("overlaps weight",
                      [&] { sparse24::prune({}, weight.dense, std::nullopt, weight.dense); }));
  EXPECT_EQ(weight.dense.bytes(), untouched);
}

}  // namespace
}  // namespace skiptile::test
