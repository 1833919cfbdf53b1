// What CUDA's errors tell the user. No GPU is needed.
#include <gtest/gtest.h>

#include "cuda/launch.cuh"
#include "skiptile/error.h"

namespace skiptile {
namespace {

void expect_message(cudaError_t status, std::initializer_list<const char*> phrases) {
  try {
    gpu::check_cuda(status);
    FAIL() << "nothing was thrown";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), Error::Kind::kRuntime);
    for (const char* phrase : phrases) {
      EXPECT_PRED_FORMAT2(testing::IsSubstring, phrase, error.what());
    }
  }
}

TEST(CudaErrors, ADriverTooOldForThePtxGetsBothVersionsAndBothCures) {
  expect_message(cudaErrorUnsupportedPtxVersion,
                 {"too old", "supports CUDA", "built with CUDA", "update the driver", "reinstall"});
}

TEST(CudaErrors, AGpuWithoutCodeIsToldWhatTheBuildHolds) {
  expect_message(cudaErrorNoKernelImageForDevice, {"_80", "8.0 or later", "reinstall"});
  expect_message(cudaErrorJitCompilationDisabled, {"_80", "PTX compiler", "reinstall"});
}

}  // namespace
}  // namespace skiptile
