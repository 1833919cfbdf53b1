// The rules of the models that were trained sparse. The Python tests hold them to references.
#include <algorithm>

#include "topk_batch.h"

namespace skiptile::test {
namespace {

SKIPTILE_SUITE_ON_EVERY_ISA(TopkModels);

TEST_P(TopkModels, AttendsToEveryKeyBelowDenseLen) {
  Config config = Config::minicpm4();
  config.topk = config.local_blocks = 4;
  config.init_blocks = 0;
  const Batch batch({{70, 500}, {2, 330}}, {.config = config});
  const Array every(DType::kInt32, {kKvHeads, 72, 8});
  fill(every, [](const Index& at) { return at[2]; });
  batch.attention();
  batch.expect_outputs(batch.attention_over(every));
}

TEST_P(TopkModels, ListsTheBestRunsAndThenTheUnfinishedOne) {
  Config config = Config::qwen4();
  config.topk = 3;
  const Array q(DType::kFloat32, {2, 2, 256});
  const Array k(DType::kFloat32, {10, 1, 256});
  fill(q, [](const Index& at) { return at[1] == 0 ? 1 : -1; });
  fill(k, [](const Index& at) { return at[0] - 4; });
  const Array blocks(DType::kInt32, {1, 2, 4});
  const topk::IndexedOptions options{.sequences = {.max_seqlen_k = 41}};
  const Scratch scratch(topk::select_indexed_workspace_bytes(q, k, config, options));
  topk::select_indexed({}, q, k, config, blocks, scratch, options);
  EXPECT_EQ(row_of(blocks, 0, 0), (Row{0, 8, 9, -1}));
  EXPECT_EQ(row_of(blocks, 0, 1), (Row{0, 8, 9, 10}));
}

TEST_P(TopkModels, GivesEachHeadOfAnIndexerItsOwnBlocks) {
  Config config = Config::minimax_m3();
  config.topk = 2;
  const Array q(DType::kBFloat16, {1, 2, 8});
  const Array k(DType::kBFloat16, {600, 1, 8});
  fill(q, [](const Index& at) { return at[1] == 0 ? 1 : -1; });
  fill(k, [](const Index& at) { return at[0] == 300 ? 1 : at[0] == 130 ? -1 : 0; });
  const Array blocks(DType::kInt32, {2, 1, 2});
  topk::select_indexed({}, q, k, config, blocks,
                       Scratch(topk::select_indexed_workspace_bytes(q, k, config)));
  EXPECT_EQ(row_of(blocks, 0, 0), (Row{2, 4}));
  EXPECT_EQ(row_of(blocks, 1, 0), (Row{1, 4}));
}

TEST_P(TopkModels, WeighsNsasBranchesByTheirGates) {
  const Batch batch({{3, 200}, {20, 20}});
  batch.compress();
  const Array ones(DType::kFloat32, {batch.compressed.size(0), kKvHeads, 8});
  const Array twos(DType::kFloat32, {220, kKvHeads, 8});
  const Array gates(DType::kFloat32, {23, 4, 3});
  fill(ones, [](const Index&) { return 1; });
  fill(twos, [](const Index&) { return 2; });
  fill(batch.v, [](const Index&) { return 3; });
  fill(gates, [](const Index& at) { return at[2] == 0 ? 100 : at[2] == 1 ? 10 : 1; });
  const topk::NsaInputs inputs{batch.q, batch.k, batch.v, batch.compressed, ones, gates, {}, twos};
  const topk::NsaOptions options{.sequences = batch.options.sequences};
  topk::nsa({}, inputs, kSmall, batch.out,
            Scratch(topk::nsa_workspace_bytes(inputs, kSmall, options)), options);
  for (const Batch::Query& query : batch.queries) {
    const bool sees_a_window = query.position + 1 >= kSmall.kernel;
    EXPECT_NEAR(get(batch.out, {query.row, 3, 7}), sees_a_window ? 132 : 32, 1e-4);
  }
}

TEST(TopkWorkspace, StaysUnderAGibibyteAtAMillionTokensOnTheCpu) {
  constexpr int64_t kTokens = 1 << 20;
  const auto shaped = [](int64_t rows, int64_t heads, int64_t channels) {
    static const uint16_t kNeverRead = 0;
    return Tensor::strided(&kNeverRead, DType::kBFloat16, {rows, heads, channels}, {0, 0, 0});
  };
  const Tensor q = shaped(kTokens, 64, 128);
  const Tensor k = shaped(kTokens, 4, 128);
  const Tensor windows = shaped(kTokens / 16, 4, 128);
  const size_t largest = std::max({
      topk::attention_workspace_bytes(q, shaped(kTokens, 2, 128), Config::minicpm4()),
      topk::nsa_workspace_bytes({q, k, k, windows, windows, shaped(kTokens, 64, 3)},
                                {.topk = 16, .local_blocks = 2}),
      topk::select_indexed_workspace_bytes(k, shaped(kTokens, 1, 128), Config::minimax_m3()),
      topk::select_indexed_workspace_bytes(shaped(kTokens, 16, 256), shaped(kTokens / 4, 1, 256),
                                           Config::qwen4()),
  });
  EXPECT_LT(largest, size_t{1} << 30);
}

}  // namespace
}  // namespace skiptile::test
