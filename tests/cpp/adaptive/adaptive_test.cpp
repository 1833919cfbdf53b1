#include "skiptile/adaptive.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "adaptive/geometry.h"
#include "support.h"

namespace skiptile::test {
namespace {

SKIPTILE_SUITE_ON_EVERY_ISA(Adaptive);

// With equal keys every summary is exact, and each row is the mean of the real values.
TEST_P(Adaptive, SummarisesEqualKeysExactly) {
  constexpr int64_t kKeys = 2110;
  constexpr int64_t kReal = 2077;
  for (const DType dtype : kFloats) {
    const Array q(dtype, {1, 133, 2, 8}, Order::kBackwards);
    const Array k(dtype, {1, kKeys, 1, 8}, Order::kColumnMajor);
    const Array v(dtype, {1, kKeys, 1, 16});
    const Array out(dtype, {1, 133, 2, 16}, Order::kColumnMajor);
    const Array lengths = Array::vector(DType::kInt32, {kReal});
    const Array density(DType::kFloat32, {1});
    const Array error(DType::kFloat32, {1});
    fill_with_reals(q);
    fill(k, [](const Index& at) { return at[1] < kReal ? 0.5 : NAN; });
    fill(v, [](const Index& at) { return at[1] < kReal ? at[1] % 4 + at[3] : NAN; });
    const adaptive::Options options{
        .density = 0.25F, .key_lengths = lengths, .report = {{density, error}}};
    adaptive::attention({}, q, k, v, out, Scratch(adaptive::workspace_bytes(q, k, v, options)),
                        options);
    EXPECT_TRUE(holds(
        out, [](const Index& at) { return 1.5 * (kReal - 1) / kReal + at[3]; }, 0x1p-7));
    EXPECT_NEAR(get(density, {0}), 0.24, 0.0101);
    EXPECT_LT(get(error, {0}), 0x1p-7);
  }
}

TEST(AdaptiveTolerance, TakesOneBlockWhereThatIsEnough) {
  const Array q(DType::kFloat32, {1, 2051, 1, 8});
  const Array k(DType::kFloat32, {1, 8195, 1, 8});
  const Array out(DType::kFloat32, {1, 2051, 1, 8});
  const Array density(DType::kFloat32, {1});
  const Array error(DType::kFloat32, {1});
  fill_with_reals(q);
  fill(k, [](const Index&) { return 1; });
  const adaptive::Options options{.report = {{density, error}}};
  adaptive::attention({}, q, k, k, out, Scratch(adaptive::workspace_bytes(q, k, k)), options);
  EXPECT_TRUE(holds(
      out, [](const Index&) { return 1; }, 1e-5));
  EXPECT_NEAR(get(density, {0}), (64.0 + 3) / 8195, 1e-6);
}

TEST(AdaptiveWorkspace, GrowsNoFasterThanTheInputs) {
  const auto bytes_for_each_token = [](int64_t tokens) {
    const uint16_t element = 0;
    const Tensor x = Tensor::strided(&element, DType::kBFloat16, {1, tokens, 8, 128}, {0, 0, 0, 0});
    return adaptive::workspace_bytes(x, x, x) / tokens;
  };
  constexpr size_t kInputBytes = size_t{3} * 8 * 128 * 2;
  for (const int64_t tokens : {30'000, 131'072, 1'000'000, 50'000'000}) {
    EXPECT_LT(bytes_for_each_token(tokens), kInputBytes * 11 / 10) << tokens;
  }
}

TEST(AdaptiveWorkspace, StaysUnderAGibibyteForAPromptOfAMillionTokens) {
  const uint16_t element = 0;
  for (const Device device : {Device{}, Device::cuda(0)}) {
    const auto heads = [&](int64_t count) {
      return Tensor::strided(&element, DType::kBFloat16, {1, 1 << 20, count, 128}, {0, 0, 0, 0},
                             device);
    };
    for (const int64_t count : {32, 64}) {
      EXPECT_LT(adaptive::workspace_bytes(heads(count), heads(8), heads(8), {.causal = true}),
                1U << 30);
    }
  }
}

// With equal keys, a row is the mean of the values that it picks: the first 16 and the last 144.
TEST_P(Adaptive, DecodesFromTheFirstAndTheLastKeys) {
  const Array q(DType::kFloat32, {1, 1, 2, 8});
  const Array k(DType::kFloat32, {4, 64, 1, 8}, Order::kColumnMajor);
  const Array v(DType::kFloat32, {4, 64, 1, 8});
  const Array out(DType::kFloat32, {1, 1, 2, 8});
  const auto [pages, heads, runs, bytes] = adaptive::sketch_shape(k);
  const Array sketch(DType::kUInt8, {pages, heads, runs, bytes});
  const Array table(DType::kInt32, {1, 4});
  const Array starts = Array::vector(DType::kInt32, {0});
  const Array lengths = Array::vector(DType::kInt64, {250});
  fill_with_reals(q);
  fill(k, [](const Index&) { return 0.5; });
  fill(v, [](const Index& at) { return (3 - at[0]) * 64 + at[1]; });
  fill(table, [](const Index& at) { return 3 - at[1]; });
  const adaptive::PagedCache cache{k, v, sketch};
  adaptive::update_sketch({}, cache, table, starts, lengths);
  const adaptive::DecodeOptions options{.keys = 160};
  const Scratch scratch(adaptive::decode_workspace_bytes(q, cache, table, lengths, options));
  adaptive::decode({}, q, cache, table, lengths, out, scratch, options);
  EXPECT_TRUE(holds(
      out, [](const Index&) { return (16 * 7.5 + 138 * 180.5) / 154; }, 1e-5));
}

TEST(AdaptiveWorkspace, IsRefusedIfShort) {
  const Array x(DType::kFloat32, {1, 2048, 1, 8});
  const Array out(DType::kFloat32, {1, 2048, 1, 8});
  const adaptive::Options options{.density = 0.5F};
  const Scratch scratch(adaptive::workspace_bytes(x, x, x, options) - 1);
  EXPECT_TRUE(
      refuses("workspace", [&] { adaptive::attention({}, x, x, x, out, scratch, options); }));
}

// NOLINTNEXTLINE(misc-no-recursion): as the kernel does
void collect_cuts(int begin, int tokens, int grain, int leaf, std::set<int>& cuts) {
  cuts.insert(begin);
  if (tokens <= leaf) return;
  const int half = adaptive::first_half(tokens, grain);
  ASSERT_TRUE(half > 0 && half < tokens);
  collect_cuts(begin, half, grain, leaf, cuts);
  collect_cuts(begin + half, tokens - half, grain, leaf, cuts);
}

TEST(AdaptiveGeometry, GroupsEndAsTheRuns) {
  for (const int tokens : {1, 33, 64, 65, 2101, 75'600}) {
    std::set<int> cuts;
    collect_cuts(0, tokens, adaptive::kBlockKeys, adaptive::kRunKeys, cuts);
    EXPECT_EQ(std::ssize(cuts), ceil_div(tokens, adaptive::kRunKeys));
    EXPECT_TRUE(std::ranges::all_of(cuts, [](int cut) { return cut % adaptive::kRunKeys == 0; }));
  }
}

TEST(AdaptiveGeometry, TheReportUsesOtherQueriesThanTheChoice) {
  for (const int queries : {1024, 2051, 1 << 29}) {
    std::set<int> rows;
    for (int probe = 0; probe < adaptive::kReportProbes; ++probe) {
      rows.insert(adaptive::probe_row(queries, 3, probe / 2));
      rows.insert(adaptive::report_row(queries, 3, probe));
    }
    EXPECT_EQ(std::ssize(rows), adaptive::kProbes + adaptive::kReportProbes);
    EXPECT_TRUE(*rows.begin() >= 0 && *rows.rbegin() < queries);
  }
}

}  // namespace
}  // namespace skiptile::test
