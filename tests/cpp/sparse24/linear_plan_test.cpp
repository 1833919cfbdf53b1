// The Hopper kernel's blocks, walked on the host.
#include "sparse24/linear/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <vector>

namespace skiptile::sparse24 {
namespace {

constexpr int kH100Multiprocessors = 132;

LinearParams product(DType dtype, int tokens, int bands, int chunks) {
  LinearParams params{.tokens = tokens, .vector_out = true};
  params.weight.dtype = dtype;
  params.weight.bands = bands;
  params.weight.chunks = chunks;
  params.out.dtype = DType::kBFloat16;
  return params;
}

// How many chunks the blocks multiply for each band and tile of tokens.
std::vector<int> chunks_multiplied(const LinearParams& params, const Plan& plan) {
  const TileShape shape = tiles_for(params.weight.dtype)[plan.tile].shape;
  const Schedule& schedule = plan.schedule;
  const int bands = params.weight.bands;
  const auto clusters = static_cast<int>(plan.blocks / schedule.cluster_blocks());
  std::vector<int> counts(static_cast<size_t>(bands) * ceil_div(params.tokens, shape.tokens));
  for (int block = 0; block < plan.blocks; ++block) {
    const Seat seat(schedule, block % schedule.cluster_blocks());
    const int chunks = seat.first_chunk(schedule, params.weight.chunks, 1) -
                       seat.first_chunk(schedule, params.weight.chunks);
    EXPECT_GT(chunks, 0);
    const int first_job = block / schedule.cluster_blocks();
    const int end_job = shape.persistent ? schedule.jobs() : first_job + 1;
    for (int job = first_job; job < end_job; job += clusters) {
      const TileOrigin origin = seat.origin(schedule, shape, job);
      for (int band = origin.band; band < std::min(origin.band + shape.bands(), bands); ++band) {
        counts.at(origin.token / shape.tokens * bands + band) += chunks;
      }
    }
  }
  return counts;
}

TEST(LinearPlan, EveryTileIsUsedAndCoversTheProductOnce) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat8E4M3}) {
    std::set<size_t> used;
    for (const int tokens :
         {1, 16, 17, 48, 64, 65, 96, 128, 160, 192, 224, 256, 384, 513, 768, 1024, 8192}) {
      for (const int bands : {1, 3, 16, 64, 129, 224}) {
        for (const int chunks : {1, 7, 8, 33, 224}) {
          const LinearParams params = product(dtype, tokens, bands, chunks);
          const Plan plan = plan_linear(params, kH100Multiprocessors);
          used.insert(plan.tile);
          EXPECT_LE(plan.schedule.cluster_blocks(), 8);
          const std::vector<int> counts = chunks_multiplied(params, plan);
          EXPECT_EQ(std::ranges::count(counts, chunks), std::ssize(counts))
              << tokens << " tokens, " << bands << " bands, " << chunks << " chunks";
        }
      }
    }
    EXPECT_EQ(used.size(), tiles_for(dtype).size());
  }
}

TEST(LinearPlan, OnlyAlignedHalvesAreStoredByTma) {
  const auto persistent = [](const LinearParams& params) {
    return kHalfTiles[plan_linear(params, kH100Multiprocessors).tile].shape.persistent;
  };
  LinearParams params = product(DType::kBFloat16, 8192, 128, 128);
  EXPECT_TRUE(persistent(params));
  params.vector_out = false;
  EXPECT_FALSE(persistent(params));
  params.vector_out = true;
  params.out.dtype = DType::kFloat32;
  EXPECT_FALSE(persistent(params));
}

}  // namespace
}  // namespace skiptile::sparse24
