#include <cmath>
#include <cstdlib>
#include <set>

#include "core/elements.h"
#include "core/overlap.h"
#include "support.h"

namespace skiptile::test {
namespace {

TEST(Divisor, AgreesWithDivisionAroundMultiplesAndAtTheTop) {
  Index divisors = {kMaxInt32 - 1, kMaxInt32};
  for (int value = 1; value <= 300; ++value) divisors.push_back(value);
  for (int shift = 9; shift < 31; ++shift) {
    for (const int nudge : {-1, 0, 1}) divisors.push_back((1 << shift) + nudge);
    divisors.push_back(random_integer(1 << shift, (int64_t{2} << shift) - 1));
  }
  for (const int64_t value : divisors) {
    const Divisor divisor(value);
    const int64_t top = kMaxInt32 / value * value;
    Index dividends = {0, value - 1, value, top - 1, top, kMaxInt32};
    for (int draw = 0; draw < 100; ++draw) dividends.push_back(random_integer(0, kMaxInt32));
    for (const int64_t dividend : dividends) {
      const auto [quotient, remainder] = divisor.divide(static_cast<int>(dividend));
      ASSERT_EQ(quotient, dividend / value) << dividend << " / " << value;
      ASSERT_EQ(remainder, dividend % value) << dividend << " % " << value;
    }
  }
}

TEST(Divisor, TakesZeroAsOne) {
  EXPECT_EQ(Divisor(0).quotient(7), 7);
  EXPECT_EQ(Divisor().quotient(kMaxInt32), kMaxInt32);
}

// A float format, decoded by its definition.
struct Format {
  int exponent_bits;
  int fraction_bits;

  uint32_t sign() const { return 1U << (exponent_bits + fraction_bits); }
  uint32_t infinity() const { return sign() - (1U << fraction_bits); }

  // As if the top exponent were an ordinary one.
  double finite(uint32_t bits) const {
    const auto exponent = static_cast<int>(bits % sign() >> fraction_bits);
    const uint32_t fraction = bits % (1U << fraction_bits);
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const double size = std::ldexp(exponent == 0 ? fraction : fraction + (1U << fraction_bits),
                                   greater(exponent, 1) - bias - fraction_bits);
    return bits >= sign() ? -size : size;
  }
};

void expect_exact_widening(Format format, float (*widen)(uint16_t)) {
  for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
    const float value = widen(bits);
    const uint32_t magnitude = bits % format.sign();
    ASSERT_EQ(std::isnan(value), magnitude > format.infinity()) << bits;
    ASSERT_EQ(std::isinf(value), magnitude == format.infinity()) << bits;
    ASSERT_EQ(std::signbit(value), bits >= format.sign()) << bits;
    ASSERT_TRUE(magnitude >= format.infinity() || value == format.finite(bits)) << bits;
  }
}

// Rounding is monotonic, so the values around every midpoint decide all the others.
void expect_rounding_to_nearest_even(Format format, uint16_t (*narrow)(float)) {
  for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
    if (bits % format.sign() >= format.infinity()) continue;
    const double value = format.finite(bits);
    const auto midpoint = static_cast<float>((value + format.finite(bits + 1)) / 2);
    ASSERT_EQ(narrow(static_cast<float>(value)), bits);
    ASSERT_EQ(narrow(std::nextafter(midpoint, 0.0F)), bits);
    ASSERT_EQ(narrow(midpoint), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(midpoint, midpoint * kInfinity)), bits + 1);
  }
  EXPECT_EQ(narrow(kInfinity), format.infinity());
  EXPECT_EQ(narrow(-0x1.fffffep127F), format.sign() + format.infinity());
  for (const uint32_t nan : {0x7f800001U, 0x7fc00000U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_GT(narrow(bits_as<float>(nan)) % format.sign(), format.infinity()) << nan;
  }
}

TEST(Float16, WidensExactly) { expect_exact_widening({5, 10}, float16_to_float); }
TEST(Float16, RoundsToNearestEven) { expect_rounding_to_nearest_even({5, 10}, float_to_float16); }
TEST(BFloat16, WidensExactly) { expect_exact_widening({8, 7}, bfloat16_to_float); }
TEST(BFloat16, RoundsToNearestEven) { expect_rounding_to_nearest_even({8, 7}, float_to_bfloat16); }

TEST(Float8, WidensExactly) {
  const Format format{4, 3};
  for (uint32_t bits = 0; bits < 256; ++bits) {
    const float value = float8_e4m3_to_float(bits);
    EXPECT_TRUE(bits % 128 == 127 ? std::isnan(value) : value == format.finite(bits)) << bits;
  }
}

// A small view around the middle of `arena`, with strides of any sign.
Tensor random_view(const Array& arena) {
  constexpr DType kTypes[] = {DType::kInt8, DType::kFloat16, DType::kFloat32, DType::kInt64};
  Tensor view;
  view.dtype = kTypes[random_integer(0, 3)];
  view.rank = static_cast<int>(random_integer(0, 4));
  view.data = static_cast<std::byte*>(arena.data) + arena.size(0) / 2 +
              random_integer(-12, 12) * size_of(view.dtype);
  for (int dim = 0; dim < view.rank; ++dim) {
    view.shape[dim] = random_integer(0, 20) == 0 ? 0 : random_integer(1, 4);
    view.strides[dim] = random_integer(-15, 15);
  }
  return view;
}

std::set<intptr_t> bytes_of(const Tensor& view) {
  std::set<intptr_t> bytes;
  const int size = size_of(view.dtype);
  for_each_index(view, [&](const Index& at) {
    auto address = reinterpret_cast<intptr_t>(view.data);
    for (int dim = 0; dim < view.rank; ++dim) address += at[dim] * view.strides[dim] * size;
    for (int byte = 0; byte < size; ++byte) bytes.insert(address + byte);
  });
  return bytes;
}

TEST(Overlap, AgreesWithBruteForce) {
  constexpr int kTrials = 5000;
  const Array arena(DType::kInt8, {4096});
  int overlapping = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Tensor a = random_view(arena);
    const Tensor b = random_view(arena);
    const std::set<intptr_t> in_a = bytes_of(a);
    bool shared = false;
    for (const intptr_t byte : bytes_of(b)) shared |= in_a.contains(byte);
    ASSERT_EQ(overlap(a, b), shared) << "trial " << trial;
    ASSERT_EQ(overlaps_itself(a), std::ssize(in_a) < a.elements() * size_of(a.dtype)) << trial;
    overlapping += shared ? 1 : 0;
  }
  EXPECT_GT(overlapping, kTrials / 10);
  EXPECT_LT(overlapping, kTrials * 9 / 10);
}

TEST(Overlap, SeparatesTheSlicesOfAHugePackedBuffer) {
  const Array first_token(DType::kBFloat16, {48, 128});  // no element is read
  const Tensor qkv = Tensor::contiguous(first_token.data, DType::kBFloat16, {64, 1 << 20, 48, 128});
  EXPECT_FALSE(overlap(qkv.slice(2, 0, 32), qkv.slice(2, 32, 40).transposed(1, 2)));
  EXPECT_TRUE(overlap(qkv.slice(2, 0, 33), qkv.slice(2, 32, 40)));
  EXPECT_FALSE(overlaps_itself(qkv.transposed(0, 3)));
}

TEST(Tensor, ViewsNameTheSameElements) {
  const Array array(DType::kInt32, {3, 4, 5});
  fill_with_integers(array, 0, 1000);
  const Tensor view = array.slice(-1, 1, 4).transposed(0, 2).unsqueezed(1);
  EXPECT_EQ(view.shape, (decltype(view.shape){3, 1, 4, 3}));
  EXPECT_TRUE(holds(view, [&](const Index& at) { return get(array, {at[3], at[2], at[0] + 1}); }));
  EXPECT_TRUE(refuses("slice is out of range", [&] { array.slice(0, 2, 4); }));
  EXPECT_TRUE(refuses("dimension is out of range", [&] { array.transposed(0, 3); }));
  EXPECT_TRUE(refuses("at most 6", [&] { view.unsqueezed(0).unsqueezed(0).unsqueezed(0); }));
}

TEST(Isa, EveryOneIsTested) {
  if (runnable_isas().size() < std::size(kAllIsas)) {
    GTEST_SKIP() << "this CPU has nothing wider than " << name_of(best_isa());
  }
}

TEST(Isa, FollowsTheEnvironment) {
  setenv("SKIPTILE_CPU_ISA", "baseline", 1);
  EXPECT_EQ(active_isa(), Isa::kBaseline);
  setenv("SKIPTILE_CPU_ISA", "mmx", 1);
  EXPECT_TRUE(refuses("SKIPTILE_CPU_ISA is \"mmx\"", active_isa));
  unsetenv("SKIPTILE_CPU_ISA");
  EXPECT_EQ(active_isa(), best_isa());
}

}  // namespace
}  // namespace skiptile::test
