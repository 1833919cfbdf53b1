#include "topk/problem.h"
#include "topk_batch.h"

namespace skiptile::test {
namespace {

// The reference of each step starts from the checked result of the step before.
void expect_every_step(const Lengths& lengths, const Setting& setting = {}) {
  const Batch batch(lengths, setting);
  batch.compress();
  batch.expect_means();
  batch.expect_choice_and_attention();
}

SKIPTILE_SUITE_ON_EVERY_ISA(TopkPrefill);

TEST_P(TopkPrefill, RunsInEveryDtypeAndOrder) {
  for (const DType dtype : kFloats) {
    for (const Order order : kAllOrders) {
      expect_every_step({{3, 225}}, {.dtype = dtype, .order = order, .head_dim = 24});
    }
  }
}

TEST_P(TopkPrefill, RunsWithTheSmallestAndLargestHeadsAndGroups) {
  expect_every_step({{2, 161}}, {.group = 1, .head_dim = 128});
  expect_every_step({{2, 161}}, {.group = 7, .head_dim = 64});
  expect_every_step({{1, 161}}, {.group = 64});
}

TEST_P(TopkPrefill, PassesFromDenseToSparseQueries) {
  expect_every_step({{143, 143}}, {.group = 1});
  expect_every_step({{70, 131}, {2, 200}, {5, 5}}, {.group = 1});
  expect_every_step({{64, 128}}, {.group = 1});
}

TEST_P(TopkPrefill, PacksShortAndEmptySequencesBetweenUnusedRows) {
  expect_every_step({{0, 0}, {33, 33}, {31, 31}, {0, 40}, {1, 129}, {4, 194}, {0, 0}},
                    {.group = 1, .margin = 2});
  expect_every_step({{1, 1}});
  expect_every_step({{0, 40}});
  expect_every_step({{0, 0}});
  expect_every_step({}, {.margin = 1});
}

TEST_P(TopkPrefill, FollowsTheConfigAndTheScale) {
  for (const Pooling pooling : {Pooling::kMax, Pooling::kSum}) {
    for (const Config& config : {
             Config{32, 16, 64, 4, 1, 2, pooling},
             Config{32, 32, 32, 3, 0, 0, pooling},   // nothing is forced
             Config{16, 8, 32, 3, 1, 2, pooling},    // everything is
             Config{96, 4, 32, 5, 2, 1, pooling},    // a window is wider than a block
             Config{512, 16, 32, 3, 1, 1, pooling},  // or than the sequence
         }) {
      expect_every_step({{4, 386}}, {.config = config});
    }
  }
  for (const float scale : {-1.5F, 0.0F}) expect_every_step({{2, 300}}, {.scale = scale});
}

TEST_P(TopkPrefill, GivesTiesToTheLowerBlock) {
  const Batch batch({{1, 300}});
  fill(batch.q, [](const Index&) { return 0; });
  batch.select();
  EXPECT_EQ(row_of(batch.blocks, 1, 0), (Row{0, 1, 2, 9}));
}

TEST_P(TopkPrefill, ChoosesByTheCallersCompressedKeys) {
  Batch batch({{2, 200}, {3, 290}});
  batch.compress();
  fill_with_reals(batch.compressed);
  batch.options.compressed = {batch.compressed.slice(0, 0, last_of(batch.offsets)), batch.offsets};
  batch.expect_choice_and_attention();
}

TEST_P(TopkPrefill, AttendsToListsWithRepeatsGapsAndLaterBlocks) {
  const Batch batch({{6, 35}, {3, 200}});
  for (const int64_t count : {0, 1, 5, topk::kMaxListed}) {
    const Array lists(DType::kInt64, {kKvHeads, 9, count}, Order::kColumnMajor);
    fill_with_integers(lists, -1, 6);
    batch.spoil_outputs();
    batch.attend(lists);
    batch.expect_outputs(batch.attention_over(lists));
  }
}

TEST_P(TopkPrefill, RefusesBeforeWriting) {
  Batch batch({{2, 200}, {1, 40}});
  const auto untouched = batch.out.bytes();
  for (const double block : {-2, 7}) {
    fill(batch.blocks, [&](const Index& at) { return at[1] == 2 ? block : 0; });
    EXPECT_TRUE(refuses("blocks holds", [&] { batch.attend(batch.blocks); }));
  }
  EXPECT_TRUE(refuses("workspace has", [&] {
    const size_t bytes = topk::attention_workspace_bytes(batch.q, batch.k, kSmall, batch.options);
    topk::attention({}, batch.q, batch.k, batch.v, kSmall, batch.out, Scratch(bytes - 1),
                    batch.options);
  }));
  batch.compress();
  set(batch.offsets, {2}, last_of(batch.offsets) - 1);
  batch.options.compressed = {batch.compressed, batch.offsets};
  EXPECT_TRUE(refuses("offsets of compressed", [&] { batch.attention(); }));
  set(batch.cu_k, {2}, 241);
  EXPECT_TRUE(refuses("cu_seqlens_k", [&] { batch.attention(); }));
  EXPECT_EQ(batch.out.bytes(), untouched);
}

}  // namespace
}  // namespace skiptile::test
