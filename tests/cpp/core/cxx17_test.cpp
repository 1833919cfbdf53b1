// The public headers as C++17, which is how this file is compiled.
#include <gtest/gtest.h>

#include <list>
#include <string>

#include "skiptile/adaptive.h"
#include "skiptile/attention.h"
#include "skiptile/rope.h"
#include "skiptile/sparse24.h"
#include "skiptile/topk.h"
#include "skiptile/version.h"
#include "skiptile/video.h"

namespace skiptile {
namespace {

using Sizes = std::array<int64_t, Tensor::kMaxRank>;

TEST(Cxx17, AShapeComesFromAnyRange) {
  const int in_array[] = {2, 3, 4};
  for (const Tensor& tensor :
       {Tensor::contiguous(nullptr, DType::kInt8, in_array),
        Tensor::contiguous(nullptr, DType::kInt8, std::vector<size_t>{2, 3, 4}),
        Tensor::contiguous(nullptr, DType::kInt8, std::list<int>{2, 3, 4})}) {
    EXPECT_EQ(tensor.rank, 3);
    EXPECT_EQ(tensor.shape, (Sizes{2, 3, 4}));
    EXPECT_EQ(tensor.strides, (Sizes{12, 4, 1}));
  }
}

TEST(Cxx17, StridesComeFromAnyRange) {
  for (const Tensor& tensor :
       {Tensor::strided(nullptr, DType::kInt8, {2, 3}, std::vector{1, -2}, Device::cuda(1)),
        Tensor::strided(nullptr, DType::kInt8, std::array{2, 3}, {1, -2}, Device::cuda(1))}) {
    EXPECT_EQ(tensor.shape, (Sizes{2, 3}));
    EXPECT_EQ(tensor.strides, (Sizes{1, -2}));
    EXPECT_EQ(tensor.device, Device::cuda(1));
  }
}

TEST(Cxx17, RangesOfTheWrongLengthAreRefused) {
  EXPECT_THROW(Tensor::contiguous(nullptr, DType::kInt8, std::vector<int>(100, 1)), Error);
  EXPECT_THROW(Tensor::strided(nullptr, DType::kInt8, {2, 3}, {1}), Error);
}

TEST(Cxx17, SectionsComeFromAVector) {
  EXPECT_EQ(rope::axis_map(rope::AxisLayout::kChunked, std::vector<int64_t>{1, 2}),
            (std::vector<int64_t>{0, 1, 1}));
}

TEST(Cxx17, TheLibraryHasTheVersionOfItsHeaders) {
  EXPECT_EQ(version(), std::to_string(SKIPTILE_VERSION_MAJOR) + "." +
                           std::to_string(SKIPTILE_VERSION_MINOR) + "." +
                           std::to_string(SKIPTILE_VERSION_PATCH));
}

}  // namespace
}  // namespace skiptile
