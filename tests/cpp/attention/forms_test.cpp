// The options by known results, and varlen(), paged() and merge() against dense().
#include <cmath>
#include <limits>

#include "skiptile/attention.h"
#include "support.h"

namespace skiptile::test {
namespace {

constexpr DType kF32 = DType::kFloat32;
constexpr int64_t kHeads = 4;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kHeadDim = 16;
constexpr int64_t kValueDim = 8;
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Array random_array(const Index& sizes, Order order = Order::kRowMajor) {
  Array array(kF32, sizes, order);
  fill_with_reals(array);
  return array;
}

testing::AssertionResult near(const Tensor& tensor, const Tensor& expected) {
  return holds(
      tensor, [&](const Index& at) { return get(expected, at); }, 1e-5, 1e-5);
}

// A packed result.
struct Output {
  Array out;
  Array lse;

  explicit Output(int64_t queries, Order order = Order::kRowMajor)
      : out(kF32, {queries, kHeads, kValueDim}, order), lse(kF32, {kHeads, queries}, order) {}
  attention::Result result() const { return {out, lse}; }
};

// dense() on one sequence of packed tensors.
Output attend(const Tensor& q, const Tensor& k, const Tensor& v, attention::DenseOptions options) {
  Output output(q.size(0));
  options.lse = output.lse.unsqueezed(0);
  const Scratch scratch(attention::workspace_bytes(q.unsqueezed(0), k.unsqueezed(0)));
  attention::dense({}, q.unsqueezed(0), k.unsqueezed(0), v.unsqueezed(0), output.out.unsqueezed(0),
                   scratch, options);
  return output;
}

void expect_rows(const Output& output, int64_t first, const Output& expected) {
  const int64_t end = first + expected.out.size(0);
  EXPECT_TRUE(near(output.out.slice(0, first, end), expected.out));
  EXPECT_TRUE(near(output.lse.slice(1, first, end), expected.lse));
}

SKIPTILE_SUITE_ON_EVERY_ISA(AttentionForms);

TEST_P(AttentionForms, AppliesTheWindowTheCapTheMaskAndTheSink) {
  const Array q(kF32, {1, kHeads, kHeadDim});
  const Array k(kF32, {4, kKvHeads, kHeadDim});
  const Array v(kF32, {4, kKvHeads, kValueDim});
  fill(q, [](const Index&) { return 100; });
  fill(k, [](const Index& at) { return at[0] == 0 ? kNan : 1; });
  fill(v, [](const Index& at) { return at[0] == 0 ? kNan : 10.0 * at[0]; });
  // The cap makes each weight 2, and the mask makes those of keys 1 to 3 into 2, 0 and 6.
  const Array mask = Array::vector(kF32, {0, 0, -kInfinity, std::log(3.0)});
  const Array sinks = Array::vector(kF32, std::vector<double>(kHeads, std::log(2.0)));
  const Output output = attend(
      q, k, v, {.window = {.left = 2}, .softcap = std::log(2.0F), .sinks = sinks, .mask = mask});
  EXPECT_TRUE(holds(
      output.out, [](const Index&) { return (2 * 10 + 6 * 30) / 10.0; }, 1e-5));
  EXPECT_TRUE(holds(
      output.lse, [](const Index&) { return std::log(10.0); }, 1e-5));
}

TEST_P(AttentionForms, VarlenGivesEachSequenceItsDenseResult) {
  const std::vector<double> query_starts{0, 1, 1, 71, 76};
  const std::vector<double> key_starts{0, 1100, 1103, 1233, 1235};
  const Array cu_q = Array::vector(DType::kInt32, query_starts);
  const Array cu_k = Array::vector(DType::kInt64, key_starts);
  const attention::Sequences sequences{cu_q, cu_k, 70, 1100};
  for (const Order order : kAllOrders) {
    const Array q = random_array({77, kHeads, kHeadDim}, order);
    const Array k = random_array({1235, kKvHeads, kHeadDim}, order);
    const Array v = random_array({1235, kKvHeads, kValueDim}, order);
    const Output output(77, order);
    attention::varlen({}, q, k, v, sequences, output.out,
                      Scratch(attention::varlen_workspace_bytes(q, k, sequences)),
                      {.causal = true, .lse = output.lse});
    for (int at = 0; at < 4; ++at) {
      const auto own = [&](const Tensor& x, const std::vector<double>& starts) {
        return x.slice(0, static_cast<int64_t>(starts[at]), static_cast<int64_t>(starts[at + 1]));
      };
      expect_rows(
          output, static_cast<int64_t>(query_starts[at]),
          attend(own(q, query_starts), own(k, key_starts), own(v, key_starts), {.causal = true}));
    }
    EXPECT_TRUE(holds(output.out.slice(0, 76, 77), [](const Index&) { return 0; }));
    EXPECT_TRUE(holds(output.lse.slice(1, 76, 77), [](const Index&) { return -kInfinity; }));
  }
}

// One sequence on pages of three tokens, which lie in reverse order.
struct PagedSequence {
  static constexpr int64_t kKeys = 100;
  static constexpr int64_t kPages = 34;

  Array q = random_array({5, kHeads, kHeadDim});
  Array k = random_array({kKeys, kKvHeads, kHeadDim});
  Array v = random_array({kKeys, kKvHeads, kValueDim});
  Array k_pages = pages_of(k);
  Array v_pages = pages_of(v);
  Array table{DType::kInt32, {1, kPages}};
  Array lengths = Array::vector(DType::kInt32, {kKeys});

  PagedSequence() {
    fill(table, [](const Index& at) { return kPages - 1 - at[1]; });
  }

  static Array pages_of(const Tensor& x) {
    Array pages(kF32, {kPages, 3, x.size(1), x.size(2)});
    fill(pages, [&](const Index& at) {
      const int64_t token = 3 * (kPages - 1 - at[0]) + at[1];
      return token < kKeys ? get(x, {token, at[2], at[3]}) : kNan;
    });
    return pages;
  }

  size_t workspace_bytes(const Tensor& queries, const attention::PagedOptions& options) const {
    return attention::paged_workspace_bytes(queries, k_pages, table, options);
  }

  void run(const Tensor& queries, const Tensor& out, const attention::PagedOptions& options) const {
    attention::paged({}, queries, k_pages, v_pages, table, lengths, out,
                     Scratch(workspace_bytes(queries, options)), options);
  }
};

TEST_P(AttentionForms, PagedTakesBatchedOrPackedQueries) {
  const PagedSequence p;
  set(p.table, {0, 0}, -77);  // before the window
  const attention::SlidingWindow window{.left = 70};
  const Output expected = attend(p.q, p.k, p.v, {.causal = true, .window = window});

  const Output batched(5);
  p.run(p.q.unsqueezed(0), batched.out.unsqueezed(0),
        {.lse = batched.lse.unsqueezed(0), .window = window});
  expect_rows(batched, 0, expected);

  const Output packed(5);
  const Array starts = Array::vector(DType::kInt32, {0, 5});
  p.run(p.q, packed.out,
        {.lse = packed.lse, .window = window, .cu_seqlens_q = starts, .max_seqlen_q = 5});
  expect_rows(packed, 0, expected);
}

TEST_P(AttentionForms, PagedRefusesBeforeWriting) {
  const PagedSequence p;
  const Tensor q = p.q.unsqueezed(0);
  const Array out(kF32, {1, 5, kHeads, kValueDim});
  const auto untouched = out.bytes();
  EXPECT_TRUE(refuses("window", [&] { p.run(q, out, {.window = {.left = -2}}); }));
  EXPECT_TRUE(refuses("softcap", [&] { p.run(q, out, {.softcap = 0.0F}); }));
  EXPECT_TRUE(refuses("workspace", [&] {
    attention::paged({}, q, p.k_pages, p.v_pages, p.table, p.lengths, out,
                     Scratch(p.workspace_bytes(q, {}) - 1));
  }));
  set(p.table, {0, 7}, PagedSequence::kPages);
  EXPECT_TRUE(refuses("page_table", [&] { p.run(q, out, {}); }));
  EXPECT_EQ(out.bytes(), untouched);
}

TEST_P(AttentionForms, MergeJoinsDisjointKeys) {
  const Array q = random_array({9, kHeads, kHeadDim});
  const Array k = random_array({30, kKvHeads, kHeadDim});
  const Array v = random_array({30, kKvHeads, kValueDim});
  const Output whole = attend(q, k, v, {});
  for (const int64_t cut : {0, 11}) {
    const Output first = attend(q, k.slice(0, 0, cut), v.slice(0, 0, cut), {});
    const Output second = attend(q, k.slice(0, cut, 30), v.slice(0, cut, 30), {});
    for (const Order order : kAllOrders) {
      const Output merged(9, order);
      attention::merge({}, first.result(), second.result(), merged.result());
      expect_rows(merged, 0, whole);
    }
  }
  const Output copy(9);
  attention::merge({}, whole.result(), std::nullopt, copy.result());
  expect_rows(copy, 0, whole);
  EXPECT_TRUE(refuses(
      "outs", [&] { attention::merge({}, whole.result(), Output(8).result(), copy.result()); }));
}

}  // namespace
}  // namespace skiptile::test
