#include "skiptile/topk.h"

#include <algorithm>
#include <cmath>

#include "core/sequences.h"
#include "support.h"
#include "topk/config.h"

namespace skiptile::test {
namespace {

using topk::Config;
using topk::Pooling;

// How many strides of keys a compressed key's window has in common with a block.
int64_t shared_strides(const Config& config, int64_t column, int64_t block) {
  const int64_t window = column * config.stride;
  const int64_t begin = std::max(window, block * config.block);
  const int64_t end = std::min(window + config.kernel, (block + 1) * config.block);
  return std::max<int64_t>(end - begin, 0) / config.stride;
}

TEST(BlockRules, WeighsEachKeyByItsOverlapWithTheBlock) {
  for (const int64_t kernel : {4, 8, 12, 32}) {
    for (const int64_t block : {4, 8, 20}) {
      const Config config{.kernel = kernel, .stride = 4, .block = block};
      const topk::BlockRules rules(config);
      for (int column = -10; column < 30; ++column) {
        const int offset = column - rules.first_column(2);
        const bool inside = 0 <= offset && offset < rules.window();
        EXPECT_EQ(inside ? rules.weight(offset) : 0, shared_strides(config, column, 2));
        EXPECT_EQ(inside, shared_strides(config, column, 2) > 0);
      }
    }
  }
}

TEST(BlockRules, ForcesTheFirstAndTheLocalBlocks) {
  const topk::BlockRules rules(Config{.init_blocks = 2, .local_blocks = 3});
  Index forced;
  for (int block = 0; block < 12; ++block) {
    if (rules.is_forced(block, 8)) forced.push_back(block);
  }
  EXPECT_EQ(forced, (Index{0, 1, 6, 7, 8}));
}

SequenceTable table_of(const PackedBatch& sequences, int64_t total_q) {
  static const Context host;
  return {Checker("test", host), sequences, total_q, std::nullopt};
}

TEST(SequenceTable, FindsEachRowPastEmptySequences) {
  const Array cu_q = Array::vector(DType::kInt32, {0, 0, 2, 2, 2, 5, 5});
  const Array cu_k = Array::vector(DType::kInt64, {0, 0, 9, 10, 10, 13, 13});
  const auto table = table_of({cu_q, cu_k, 3, 9}, 6);
  const Index positions = {7, 8, 0, 1, 2};
  for (int row = 0; row < 5; ++row) {
    const Sequence sequence = table.around(row);
    EXPECT_TRUE(sequence.holds(row));
    EXPECT_EQ(sequence.position(row), positions[row]);
    EXPECT_EQ(sequence.k_begin, row < 2 ? 0 : 10);
  }
  EXPECT_FALSE(table.around(5).holds(5));
}

TEST(SequenceTable, PutsOneSequencesQueriesLast) {
  EXPECT_EQ(table_of({.max_seqlen_k = 129}, 1).around(0).position(0), 128);
}

// A GPU meets offsets that nothing has checked.
TEST(SequenceTable, EmptiesASequenceWithBadOffsets) {
  const Array cu_q = Array::vector(DType::kInt64, {0, 2, 4});
  const auto table = table_of({.cu_seqlens_q = cu_q, .max_seqlen_q = 2}, 4);
  for (const double wild : {-0x1p63, -1.0, 1.0, 5.0, 0x1p62}) {
    set(cu_q, {2}, wild);
    EXPECT_EQ(table[0].q_length, 2);
    EXPECT_EQ(table[1].q_length, 0);
    EXPECT_EQ(table[1].k_length, 0);
    EXPECT_TRUE(refuses("at sequence 1", [&] { table.report_faults(0, 1); }));
  }
}

SKIPTILE_SUITE_ON_EVERY_ISA(BlockScores);

// Element `at` of the result, for a query at `position`.
double block_score(const Tensor& scores, const Config& config, const Index& at, int64_t position) {
  const int64_t block = at[2];
  const int64_t own = position / config.block;
  if (block > own) return -INFINITY;
  if (block < config.init_blocks || block > own - config.local_blocks) return INFINITY;
  std::optional<double> pooled;
  const int64_t end = std::min(scores.size(2), (block + 1) * config.block / config.stride);
  for (int64_t column = end - 1; column >= 0; --column) {
    const auto weight = static_cast<double>(shared_strides(config, column, block));
    if (weight == 0) break;
    const double score = get(scores, {at[0], at[1], column});
    pooled = config.pooling == Pooling::kSum ? pooled.value_or(0) + weight * score
                                             : std::max(pooled.value_or(score), score);
  }
  return pooled.value_or(0);
}

void expect_pooling(Config config, DType dtype, Order order, int64_t queries, int64_t keys,
                    int64_t columns) {
  const Array scores(dtype, {2, queries, columns}, order);
  fill_with_integers(scores, -3, 3);
  for (const Pooling pooling : {Pooling::kMax, Pooling::kSum}) {
    config.pooling = pooling;
    const Array out(DType::kFloat32, {2, queries, ceil_div(keys, config.block)}, order);
    topk::block_scores({}, scores, config, out, {.max_seqlen_k = keys});
    EXPECT_TRUE(holds(
        out,
        [&](const Index& at) { return block_score(scores, config, at, keys - queries + at[1]); }))
        << keys << " keys, " << columns << " columns";
  }
}

TEST_P(BlockScores, PoolsEveryDtypeAndOrder) {
  for (const DType dtype : kFloats) {
    for (const Order order : kAllOrders)
      expect_pooling({4, 2, 8, 4, 1, 2}, dtype, order, 19, 77, 37);
  }
}

TEST_P(BlockScores, PoolsTooFewAndTooManyColumns) {
  for (const int64_t columns : {0, 1, 4, 5, 17, 50}) {
    expect_pooling({6, 2, 4, 1, 0, 0}, DType::kBFloat16, Order::kRowMajor, 45, 45, columns);
    expect_pooling({2, 2, 4, 9, 5, 1}, DType::kFloat32, Order::kRowMajor, 45, 45, columns);
  }
}

TEST_P(BlockScores, PoolsLongRowsAndWideWindows) {
  expect_pooling({}, DType::kFloat16, Order::kRowMajor, 3, 80001, 4999);
  expect_pooling({2, 1, 2047, 1, 0, 0}, DType::kFloat32, Order::kRowMajor, 1, 5000, 4999);
  expect_pooling({2, 1, 2100, 1, 0, 0}, DType::kFloat32, Order::kRowMajor, 1, 5000, 4999);
}

TEST_P(BlockScores, PoolsPackedSequencesAndZeroesRowsOutsideThem) {
  const Config config{4, 2, 4, 3, 1, 1};
  const Array scores(DType::kFloat32, {1, 66, 15});
  const Array out(DType::kFloat32, {1, 66, 9});
  const Array offsets = Array::vector(DType::kInt32, {0, 33, 33, 64});
  fill_with_reals(scores);
  topk::block_scores({}, scores, config, out, {.cu_seqlens_q = offsets, .max_seqlen_q = 33});
  EXPECT_TRUE(holds(out, [&](const Index& at) {
    return at[1] < 64 ? block_score(scores, config, at, at[1] % 33) : 0;
  }));
}

TEST_P(BlockScores, RefusesBeforeWriting) {
  const Array scores(DType::kFloat32, {1, 4, 3});
  const Array out(DType::kFloat32, {1, 4, 1});
  const Array offsets = Array::vector(DType::kInt32, {0, 3, 2});
  const auto untouched = out.bytes();
  const auto pool = [&](const Config& config, const topk::Sequences& sequences) {
    topk::block_scores({}, scores, config, out, sequences);
  };
  EXPECT_TRUE(refuses("multiple of stride", [&] { pool({.kernel = 24}, {}); }));
  EXPECT_TRUE(refuses("at most topk", [&] { pool({.topk = 33}, {}); }));
  EXPECT_TRUE(refuses("only 3 keys", [&] { pool({}, {.max_seqlen_k = 3}); }));
  EXPECT_TRUE(refuses("out has shape", [&] { pool({}, {.max_seqlen_k = 65}); }));
  EXPECT_TRUE(refuses("max_seqlen_q is needed", [&] { pool({}, {.cu_seqlens_q = offsets}); }));
  EXPECT_TRUE(
      refuses("goes from 3 to 2", [&] { pool({}, {.cu_seqlens_q = offsets, .max_seqlen_q = 4}); }));
  EXPECT_EQ(out.bytes(), untouched);
}

}  // namespace
}  // namespace skiptile::test
