#include "skiptile/attention.h"

#include <cmath>
#include <numeric>

#include "core/portable.h"
#include "skiptile/video.h"
#include "support.h"

namespace skiptile::test {
namespace {

// Whether a query, given as (batch, token, head), sees a key.
using Mask = std::function<bool(const Index& query, int64_t key)>;

// Two batch entries, with two query heads for one kv head.
struct Problem {
  Array q;
  Array k;
  Array v;
  Array out;
  Array lse;

  Problem(DType dtype, int64_t queries, int64_t keys, int64_t head_dim,
          Order order = Order::kRowMajor)
      : q(dtype, {2, queries, 2, head_dim}, order),
        k(dtype, {2, keys, 1, head_dim}, order),
        v(dtype, {2, keys, 1, head_dim}, order),
        out(dtype, {2, queries, 2, head_dim}, order),
        lse(DType::kFloat32, {2, 2, queries}, order) {
    for (const Array* input : {&q, &k, &v}) fill_with_reals(*input);
  }

  // One head of one token.
  static std::vector<double> row(const Tensor& x, int64_t batch, int64_t token, int64_t head) {
    std::vector<double> values(x.size(3));
    for (int64_t at = 0; at < x.size(3); ++at) values[at] = get(x, {batch, token, head, at});
    return values;
  }

  void expect_attention(const Mask& sees, bool with_lse) const {
    const int64_t head_dim = q.size(3);
    std::vector<std::vector<double>> keys[2];
    std::vector<std::vector<double>> values[2];
    for_each_index(k.slice(3, 0, 1), [&](const Index& at) {
      keys[at[0]].push_back(row(k, at[0], at[1], 0));
      values[at[0]].push_back(row(v, at[0], at[1], 0));
    });
    const Array exact(DType::kFloat64, {2, q.size(1), 2, head_dim});
    const Array exact_lse(DType::kFloat64, {2, 2, q.size(1)});
    for_each_index(q.slice(3, 0, 1), [&](const Index& at) {
      const std::vector<double> query = row(q, at[0], at[1], at[2]);
      std::vector<double> sums(head_dim);
      double total = 0;
      for (int64_t key = 0; key < k.size(1); ++key) {
        if (!sees(at, key)) continue;
        const double logit =
            std::inner_product(query.begin(), query.end(), keys[at[0]][key].begin(), 0.0);
        const double weight = std::exp(logit / std::sqrt(head_dim));
        total += weight;
        for (int64_t c = 0; c < head_dim; ++c) sums[c] += weight * values[at[0]][key][c];
      }
      for (int64_t c = 0; c < head_dim; ++c) {
        set(exact, {at[0], at[1], at[2], c}, total == 0 ? 0 : sums[c] / total);
      }
      set(exact_lse, {at[0], at[2], at[1]}, std::log(total));
    });
    const double ulp = q.dtype == DType::kFloat32 ? 0x1p-23 : 0x1p-7;
    EXPECT_TRUE(holds(
        out, [&](const Index& at) { return get(exact, at); }, ulp, 1e-5));
    if (!with_lse) return;
    EXPECT_TRUE(holds(
        lse, [&](const Index& at) { return get(exact_lse, at); }, 0, 1e-5));
  }
};

SKIPTILE_SUITE_ON_EVERY_ISA(Attention);

void expect_dense(const Problem& p, bool causal) {
  const Array lengths(DType::kInt32, {2});
  fill(lengths, [&](const Index& at) { return p.k.size(1) >> at[0]; });
  attention::dense({}, p.q, p.k, p.v, p.out, Scratch(attention::workspace_bytes(p.q, p.k)),
                   {.causal = causal, .key_lengths = lengths, .lse = p.lse});
  const auto sees = [&](const Index& query, int64_t key) {
    const int64_t length = p.k.size(1) >> query[0];
    return key < length && (!causal || key <= length - p.q.size(1) + query[1]);
  };
  p.expect_attention(sees, true);
}

TEST_P(Attention, AttendsInEveryDtypeAndOrder) {
  for (const DType dtype : kFloats) {
    for (const Order order : kAllOrders) expect_dense({dtype, 5, 19, 24, order}, true);
  }
}

TEST_P(Attention, AttendsAcrossTileEdges) {
  for (const bool causal : {false, true}) {
    expect_dense({DType::kFloat32, 129, 131, 8}, causal);
    expect_dense({DType::kFloat32, 1, 65, 256}, causal);
    expect_dense({DType::kFloat32, 3, 0, 8}, causal);
    expect_dense({DType::kFloat32, 0, 3, 8}, causal);
  }
}

TEST_P(Attention, RunsWithoutTheWorkspaceThatItsSplitsWouldTake) {
  const Problem p(DType::kFloat32, 1, 1100, 8);
  ASSERT_GT(attention::workspace_bytes(p.q, p.k), 500U);
  attention::dense({}, p.q, p.k, p.v, p.out, Workspace{}, {.lse = p.lse});
  p.expect_attention([](const Index&, int64_t) { return true; }, true);
}

TEST_P(Attention, RoundsToEightBitsInAWorkspaceOfItsOwn) {
  const Problem p(DType::kFloat32, 20, 333, 24);
  const Array rounded(DType::kFloat32, {2, 20, 2, 24});
  const size_t bytes = attention::workspace_bytes(p.q, p.k);
  for (const bool causal : {false, true}) {
    attention::dense({}, p.q, p.k, p.v, p.out, Scratch(bytes), {.causal = causal});
    const attention::DenseOptions options{.causal = causal, .precision = Precision::kInt8};
    EXPECT_THROW(attention::dense({}, p.q, p.k, p.v, rounded, Scratch(bytes), options), Error);
    attention::dense({}, p.q, p.k, p.v, rounded,
                     Scratch(bytes + attention::int8_workspace_bytes(p.q, p.k, p.v)), options);
    double error = 0;
    double norm = 0;
    for_each_index(rounded, [&](const Index& at) {
      error += std::pow(get(rounded, at) - get(p.out, at), 2);
      norm += std::pow(get(p.out, at), 2);
    });
    EXPECT_NEAR(std::sqrt(error / norm), 0.03, 0.025);
  }
}

TEST_P(Attention, FollowsABlockMask) {
  const Problem p(DType::kFloat32, 130, 130, 8);
  for (const int64_t block : {64, 128}) {
    const int64_t blocks = ceil_div(int64_t{130}, block);
    const Array mask(DType::kBool, {1, 2, blocks, blocks});
    fill_with_integers(mask, 0, 1);
    const bool causal = block == 64;
    attention::block_sparse({}, p.q, p.k, p.v, mask, p.out,
                            Scratch(attention::workspace_bytes(p.q, p.k)),
                            {.block_size = block, .causal = causal, .lse = p.lse});
    const auto sees = [&](const Index& query, int64_t key) {
      if (causal && key > query[1]) return false;
      return get(mask, {0, query[2], query[1] / block, key / block}) != 0;
    };
    p.expect_attention(sees, true);
  }
}

TEST_P(Attention, RefusesBeforeWriting) {
  const Problem p(DType::kFloat32, 3, 3, 16);
  const Scratch scratch(attention::workspace_bytes(p.q, p.k));
  const auto untouched = p.out.bytes();
  EXPECT_TRUE(refuses("key_lengths", [&] {
    attention::dense({}, p.q, p.k, p.v, p.out, scratch,
                     {.key_lengths = Array::vector(DType::kInt64, {3, 4})});
  }));
  EXPECT_TRUE(
      refuses("overlaps q", [&] { attention::dense({}, p.out, p.k, p.v, p.out, scratch); }));
  EXPECT_TRUE(refuses("block_size is 32", [&] {
    attention::block_sparse({}, p.q, p.k, p.v, Array(DType::kBool, {1, 1, 1, 1}), p.out, scratch,
                            {.block_size = 32});
  }));
  EXPECT_EQ(p.out.bytes(), untouched);
}

SKIPTILE_SUITE_ON_EVERY_ISA(VideoAttention);

TEST_P(VideoAttention, ProfilesThenAttendsInsideTheBand) {
  constexpr int64_t kFrames = 3;
  constexpr int64_t kPatches = 43;
  constexpr int64_t kVideo = kFrames * kPatches;
  constexpr int64_t kText = 5;
  const Problem p(DType::kFloat32, kVideo + kText, kVideo + kText, 8);
  const Array text_lengths = Array::vector(DType::kInt32, {kText, 2});
  const video::Options options{
      .half_width = 20, .sink = 3, .text_lengths = text_lengths, .samples = 7};
  for (const bool text_first : {false, true}) {
    const video::Layout layout{kFrames, kPatches, kText, text_first};
    const Array kinds(DType::kInt32, {2, 2});
    const auto sees = [&](const Index& query, int64_t key) {
      const auto is_text = [&](int64_t at) { return text_first ? at < kText : at >= kVideo; };
      if (is_text(key)) return key - (text_first ? 0 : kVideo) < (query[0] == 0 ? kText : 2);
      if (is_text(query[1])) return true;
      const bool temporal = get(kinds, {query[0], query[2]}) != 0;
      const auto placed = [&](int64_t token) {
        const int64_t at = token - (text_first ? kText : 0);
        return temporal ? at % kPatches * kFrames + at / kPatches : at;
      };
      return std::abs(placed(query[1]) - placed(key)) < options.half_width ||
             placed(key) < options.sink;
    };
    const Scratch scratch(video::attention_workspace_bytes(p.q, p.k, layout, options));
    if (text_first) {
      fill(kinds, [](const Index& at) { return at[0] ^ at[1]; });
      video::attention({}, p.q, p.k, p.v, layout, kinds, p.out, scratch, options);
    } else {
      video::profile({}, p.q, p.k, p.v, layout, kinds,
                     Scratch(video::profile_workspace_bytes(p.q, layout, options)), options);
      video::attention({}, p.q, p.k, p.v, layout, std::nullopt, p.out, scratch, options);
    }
    p.expect_attention(sees, false);
  }
}

}  // namespace
}  // namespace skiptile::test
