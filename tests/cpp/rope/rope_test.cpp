#include "skiptile/rope.h"

#include <cmath>
#include <cstring>

#include "support.h"

namespace skiptile::test {
namespace {

using rope::AxisLayout;
using rope::Pairing;

constexpr int64_t kTableRows = 7;

TEST(AxisMap, GivesEachLayout) {
  EXPECT_EQ(rope::axis_map(AxisLayout::kChunked, Index{1, 2, 0, 1}), (Index{0, 1, 1, 3}));
  EXPECT_EQ(rope::axis_map(AxisLayout::kInterleaved, Index{3, 2, 1}), (Index{0, 1, 2, 0, 1, 0}));
  EXPECT_EQ(rope::axis_map(AxisLayout::kRoundRobin, Index{1, 2, 3}), (Index{0, 1, 2, 1, 2, 2}));
  EXPECT_EQ(rope::axis_map(AxisLayout::kErnie, Index{2, 2, 1}), (Index{1, 2, 1, 2, 0}));
  EXPECT_TRUE(refuses("h = w", [] { rope::axis_map(AxisLayout::kErnie, Index{2, 3, 1}); }));
  EXPECT_TRUE(refuses("takes 3", [] { rope::axis_map(AxisLayout::kInterleaved, Index{2, 3}); }));
}

SKIPTILE_SUITE_ON_EVERY_ISA(Rope);

struct Rotation {
  Tensor cos;
  Tensor sin;
  Tensor positions;
  Index axes;
  Pairing pairing;

  // The exact result for an element of x [batch, tokens, heads, head_dim].
  double of(const Tensor& x, const Index& at) const {
    const int64_t frequencies = cos.size(1);
    const int64_t channel = at[3];
    if (channel >= 2 * frequencies) return get(x, at);
    const bool adjacent = pairing == Pairing::kAdjacent;
    const int64_t j = adjacent ? channel / 2 : channel % frequencies;
    const int64_t partner = adjacent ? channel ^ 1 : (channel + frequencies) % (2 * frequencies);
    const auto row = static_cast<int64_t>(get(positions, {axes[j], at[0], at[1]}));
    const double cross = get(x, {at[0], at[1], at[2], partner}) * get(sin, {row, j});
    return get(x, at) * get(cos, {row, j}) + (partner > channel ? -cross : cross);
  }

  testing::AssertionResult rounded_once(const Tensor& result, const Tensor& before) const {
    const double half_ulp = result.dtype == DType::kBFloat16  ? 0x1p-8
                            : result.dtype == DType::kFloat16 ? 0x1p-11
                                                              : 0x1p-24;
    const auto exact = [&](const Index& at) { return of(before, at); };
    return holds(result, exact, half_ulp, 0x1p-22);
  }
};

void expect_rotation(DType dtype, DType table_dtype, Pairing pairing, int64_t frequencies,
                     Order order, Order table_order, int64_t tokens = 3) {
  const int64_t head_dim = 2 * frequencies + 3 * random_integer(0, 1);
  const Array qk(dtype, {2, tokens, 3, head_dim}, order);
  const Array table(table_dtype, {kTableRows, 2 * frequencies}, table_order);
  const Array positions(frequencies % 2 == 0 ? DType::kInt32 : DType::kInt64, {4, 2, tokens},
                        order);
  fill_with_reals(qk);
  fill_with_reals(table);
  fill_with_integers(positions, 0, kTableRows - 1);
  Rotation rotation{table.slice(1, 0, frequencies), table.slice(1, frequencies, 2 * frequencies),
                    positions, Index(frequencies), pairing};
  for (int64_t& axis : rotation.axes) axis = random_integer(0, 3);
  const Array before = copy_of(qk);
  rope::apply({}, qk.slice(2, 0, 2), qk.slice(2, 2, 3), rotation.cos, rotation.sin,
              {.positions = positions, .axes = rotation.axes, .pairing = pairing});
  EXPECT_TRUE(rotation.rounded_once(qk, before)) << frequencies << " frequencies";
}

TEST_P(Rope, RotatesEveryDtypeAndWidth) {
  for (const DType dtype : kFloats) {
    for (const DType table_dtype : kFloats) {
      for (const Pairing pairing : {Pairing::kHalf, Pairing::kAdjacent}) {
        for (const int64_t frequencies : {1, 8, 32, 61}) {
          expect_rotation(dtype, table_dtype, pairing, frequencies, Order::kRowMajor,
                          Order::kRowMajor);
        }
      }
    }
  }
}

TEST_P(Rope, RotatesEveryOrder) {
  for (const Order order : kAllOrders) {
    for (const Order table_order : kAllOrders) {
      for (const Pairing pairing : {Pairing::kHalf, Pairing::kAdjacent}) {
        expect_rotation(DType::kBFloat16, DType::kFloat32, pairing, 53, order, table_order);
      }
    }
  }
}

TEST_P(Rope, RotatesTheMostFrequenciesOnSeveralThreads) {
  expect_rotation(DType::kBFloat16, DType::kBFloat16, Pairing::kHalf, 1024, Order::kRowMajor,
                  Order::kRowMajor, 5);
}

TEST_P(Rope, KeepsANanWhoseLowBitsWouldCarry) {
  const Array table(DType::kFloat32, {1, 61});
  std::memset(table.data, 0xff, table.bytes().size());
  for (const Pairing pairing : {Pairing::kHalf, Pairing::kAdjacent}) {
    const Array q(DType::kBFloat16, {1, 1, 122});
    fill_with_reals(q);
    rope::apply({}, q, std::nullopt, table, table, {.pairing = pairing});
    EXPECT_TRUE(holds(q, [](const Index&) { return NAN; }));
  }
}

TEST_P(Rope, AcceptsNoTokens) {
  const Array table(DType::kFloat32, {0, 4});
  EXPECT_NO_THROW(rope::apply({}, Array(DType::kFloat16, {0, 2, 8}), std::nullopt, table, table));
}

TEST_P(Rope, RefusesBeforeWriting) {
  const Array q(DType::kFloat32, {2, 1, 8});
  const Array table(DType::kFloat32, {kTableRows, 4});
  const auto untouched = q.bytes();
  const auto rotate = [&](const std::optional<Tensor>& k, const rope::ApplyOptions& options) {
    rope::apply({}, q, k, table, table, options);
  };
  EXPECT_TRUE(refuses("positions holds 7 for token 1", [&] {
    rotate(std::nullopt, {.positions = Array::vector(DType::kInt32, {0, kTableRows})});
  }));
  const Array positions = Array::vector(DType::kInt64, {0, 1});
  EXPECT_TRUE(refuses("axes holds 1", [&] {
    rotate(std::nullopt, {.positions = positions.unsqueezed(0),
                          .axes_tensor = Array::vector(DType::kInt32, {0, 0, 0, 1})});
  }));
  EXPECT_TRUE(refuses("overlaps k", [&] { rotate(q, {}); }));
  EXPECT_TRUE(refuses("k has shape", [&] { rotate(Array(DType::kFloat32, {3, 1, 8}), {}); }));
  EXPECT_TRUE(refuses(
      "k has dtype",
      [&] {
        rotate(Array(DType::kFloat16, {2, 1, 8}), {});
      },
      Error::Kind::kType));
  EXPECT_TRUE(refuses("but the call runs on cuda:0",
                      [&] { rope::apply({Device::cuda()}, q, std::nullopt, table, table); }));
  EXPECT_EQ(q.bytes(), untouched);
}

SKIPTILE_SUITE_ON_EVERY_ISA(Gather);

TEST_P(Gather, CopiesPromptsAndLastRows) {
  const Array lengths = Array::vector(DType::kInt32, {2, 0, kTableRows, 1, 0});
  const Index prompt_rows = {0, 1, 0, 1, 2, 3, 4, 5, 6, 0};
  const Index last_rows = {1, -1, 6, 0, -1};
  for (const DType dtype : {DType::kInt8, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    for (const Order order : kAllOrders) {
      for (const int64_t width : {0, 1, 13, 80}) {
        const Array cache(dtype, {kTableRows, width}, order);
        fill_with_integers(cache, 1, 100);
        const auto holds_rows = [&](const Tensor& out, const Index& rows) {
          return holds(out, [&](const Index& at) {
            return rows[at[0]] < 0 ? 0 : get(cache, {rows[at[0]], at[1]});
          });
        };
        ASSERT_EQ(rope::prefill_rows({}, cache, lengths), std::ssize(prompt_rows));
        const Array prompts(dtype, {std::ssize(prompt_rows), width});
        rope::gather_prefill({}, cache, lengths, prompts);
        EXPECT_TRUE(holds_rows(prompts, prompt_rows));
        const Array last(dtype, {lengths.size(0), width}, order);
        rope::gather_decode({}, cache, lengths, last);
        EXPECT_TRUE(holds_rows(last, last_rows));
      }
    }
  }
}

TEST_P(Gather, StreamsALargeOutput) {
  constexpr int64_t kSequences = 1100;
  const Array cache(DType::kInt32, {16, 256});
  const Array lengths(DType::kInt64, {kSequences});
  const Array out(DType::kInt32, {kSequences * 16, 256});
  fill_with_integers(cache, 0, 1 << 30);
  fill_with_integers(lengths, 16, 16);
  rope::gather_prefill({}, cache, lengths, out);
  for (int64_t sequence = 0; sequence < kSequences; ++sequence) {
    const void* rows = out.slice(0, sequence * 16, (sequence + 1) * 16).data;
    ASSERT_EQ(std::memcmp(rows, cache.data, cache.bytes().size()), 0) << sequence;
  }
}

TEST_P(Gather, RefusesBeforeWriting) {
  const Array cache(DType::kFloat32, {kTableRows, 4});
  const Array out(DType::kFloat32, {2, 4});
  fill_with_reals(cache);
  const auto untouched = out.bytes();
  EXPECT_TRUE(refuses("lengths[1] is 8", [&] {
    rope::gather_decode({}, cache, Array::vector(DType::kInt32, {1, 8}), out);
  }));
  EXPECT_TRUE(refuses("lengths[0] is -1", [&] {
    rope::gather_prefill({}, cache, Array::vector(DType::kInt64, {-1, 3}), out);
  }));
  EXPECT_TRUE(refuses("lengths sum to 3", [&] {
    rope::gather_prefill({}, cache, Array::vector(DType::kInt32, {1, 2}), out);
  }));
  EXPECT_EQ(out.bytes(), untouched);
}

}  // namespace
}  // namespace skiptile::test
