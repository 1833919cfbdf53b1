#include "skiptile/video.h"
#include "support.h"
#include "video/token_order.h"

namespace skiptile::test {
namespace {

using video::Layout;

constexpr Layout kLayouts[] = {{3, 5, 0}, {3, 5, 2}, {4, 3, 2, true}, {1, 7, 1}, {0, 0, 3}, {0, 4}};

int64_t tokens_of(const Layout& layout) {
  return layout.frames * layout.frame_tokens + layout.text_tokens;
}

// The original token that stands at each place of a temporal head.
Index placed_order(const Layout& layout) {
  const int64_t first = layout.text_first ? layout.text_tokens : 0;
  Index order;
  while (std::ssize(order) < first) order.push_back(std::ssize(order));
  for (int64_t patch = 0; patch < layout.frame_tokens; ++patch) {
    for (int64_t frame = 0; frame < layout.frames; ++frame) {
      order.push_back(first + frame * layout.frame_tokens + patch);
    }
  }
  while (std::ssize(order) < tokens_of(layout)) order.push_back(std::ssize(order));
  return order;
}

TEST(TokenOrder, TransposesTheVideoAndLeavesTheText) {
  for (const Layout& layout : kLayouts) {
    const video::TokenOrder order(layout);
    const Index expected = placed_order(layout);
    for (int place = 0; place < std::ssize(expected); ++place) {
      EXPECT_EQ(order.original(place), expected[place]);
      EXPECT_EQ(order.placed(static_cast<int>(expected[place])), place);
    }
  }
}

TEST(TokenOrder, HoldsAtTheMostTokens) {
  constexpr int kFrames = 32767;
  constexpr int kPatches = 32769;
  const video::TokenOrder order({kFrames, kPatches, 1, true});
  for (const int frame : {0, 1, kFrames - 1}) {
    for (const int patch : {0, 1, kPatches - 1}) {
      EXPECT_EQ(order.placed(1 + frame * kPatches + patch), 1 + patch * kFrames + frame);
      EXPECT_EQ(order.original(1 + patch * kFrames + frame), 1 + frame * kPatches + patch);
    }
  }
}

SKIPTILE_SUITE_ON_EVERY_ISA(Placement);

void expect_round_trip(const Layout& layout, DType dtype, int64_t head_dim, Order order) {
  const Index shape = {2, tokens_of(layout), 3, head_dim};
  const Array x(dtype, shape, order);
  const Array kinds(dtype == DType::kInt8 ? DType::kBool : DType::kInt64, {2, 3}, order);
  fill_with_integers(x, -100, 100);
  fill(kinds, [](const Index& at) { return (at[0] + at[1]) % 2; });

  const Array heads_first(dtype, {2, 3, tokens_of(layout), head_dim});
  const Tensor placed = heads_first.transposed(1, 2);
  video::place({}, x, layout, kinds, placed);
  const Index source = placed_order(layout);
  EXPECT_TRUE(holds(placed, [&](const Index& at) {
    const bool temporal = get(kinds, {at[0], at[2]}) != 0;
    return get(x, {at[0], temporal ? source[at[1]] : at[1], at[2], at[3]});
  }));

  const Array restored(dtype, shape, order);
  video::restore({}, placed, layout, kinds, restored);
  EXPECT_EQ(restored.bytes(), x.bytes());
}

TEST_P(Placement, MovesEveryLayout) {
  for (const Layout& layout : kLayouts) {
    for (const int64_t head_dim : {0, 1, 40}) {
      expect_round_trip(layout, DType::kBFloat16, head_dim, Order::kRowMajor);
    }
  }
}

TEST_P(Placement, MovesEveryElementSizeAndOrder) {
  for (const DType dtype : {DType::kInt8, DType::kFloat16, DType::kFloat32, DType::kFloat64}) {
    for (const Order order : kAllOrders) expect_round_trip({3, 5, 2}, dtype, 7, order);
  }
}

TEST_P(Placement, MovesOnSeveralThreads) {
  expect_round_trip({3, 35, 2}, DType::kFloat64, 40, Order::kRowMajor);
}

TEST_P(Placement, RefusesBeforeWriting) {
  const Array x(DType::kFloat32, {1, 6, 2, 4});
  const Array out(DType::kFloat32, {1, 6, 2, 4});
  const Array kinds(DType::kInt32, {1, 2});
  fill_with_reals(x);
  const auto untouched = out.bytes();
  EXPECT_TRUE(refuses("the layout has 7", [&] { video::place({}, x, {2, 3, 1}, kinds, out); }));
  EXPECT_TRUE(refuses("layout.frames", [&] { video::place({}, x, {-2, -3}, kinds, out); }));
  EXPECT_TRUE(refuses("overlaps x", [&] { video::restore({}, out, {2, 3}, kinds, out); }));
  EXPECT_TRUE(refuses("head_kinds has shape", [&] {
    video::place({}, x, {2, 3}, kinds.transposed(0, 1), out);
  }));
  EXPECT_EQ(out.bytes(), untouched);
}

}  // namespace
}  // namespace skiptile::test
