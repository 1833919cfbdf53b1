// The PTX wrappers on their own: one tile by TMA, and one product in each operand form. Small
// integers make every result exact.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "core/gpu.h"
#include "cuda/early_launch.cuh"
#include "cuda/packet.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/swizzled_tile.cuh"
#include "cuda/tensor_map.cuh"
#include "skiptile/error.h"

namespace skiptile {
namespace {

constexpr int kSize = 128;
constexpr int kProductRows = 64;
constexpr DType kType = DType::kBFloat16;
using Tile = gpu::SwizzledTile<kSize, kSize>;

struct Shared {
  Tile a;
  Tile b;
  ptx::Barrier arrived;
};

enum class Form { kTile, kSharedA, kRegisterA, kTransposedB, kMma, kMmaTransposedB };

template <Form kForm>
__device__ void multiply(Shared& shared, float (&d)[kSize / 2]) {
  const int lane = threadIdx.x % 32;
  const uint32_t a_address = ptx::shared_address(&shared.a);
  const uint32_t b_address = ptx::shared_address(&shared.b);
  const ptx::MatrixDescriptor a(a_address);
  const ptx::MatrixDescriptor b(b_address, kForm == Form::kTransposedB ? Tile::kPanelBytes : 16);
#pragma unroll
  for (int step = 0; step < kSize / 16; ++step) {
    uint32_t a_parts[4];
    const uint32_t a_row = Tile::offset(threadIdx.x / 32 * 16 + lane % 16, lane / 16);
    ptx::load_matrices(a_parts, a_address + Tile::along(a_row, step));
    if constexpr (kForm == Form::kMma || kForm == Form::kMmaTransposedB) {
#pragma unroll
      for (int group = 0; group < kSize / 16; ++group) {
        uint32_t b_parts[4];
        if constexpr (kForm == Form::kMma) {
          const int row = 16 * group + lane / 16 * 8 + lane % 8;
          ptx::load_matrices(b_parts, b_address + Tile::offset(row, 2 * step + lane / 8 % 2));
        } else {
          ptx::load_matrices_transposed(
              b_parts, b_address + Tile::offset(16 * step + lane % 16, 2 * group + lane / 16));
        }
        ptx::mma<kType>(d + 8 * group, a_parts, b_parts);
        ptx::mma<kType>(d + 8 * group + 4, a_parts, b_parts + 2);
      }
    } else {
      ptx::pin(d);
      ptx::wgmma_fence();
      if constexpr (kForm == Form::kSharedA) {
        ptx::wgmma<kType, true>(d, a.at(Tile::along(0, step)), b.at(Tile::along(0, step)));
      } else if constexpr (kForm == Form::kRegisterA) {
        ptx::wgmma<kType, true, false>(d, a_parts, b.at(Tile::along(0, step)));
      } else {
        ptx::wgmma<kType, true, true>(d, a_parts, b.at(16 * step * Tile::kRowBytes));
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::pin(d);
    }
  }
}

// Loads a from `first_row` of head 0 and b from head 1. Writes a itself, or its product with b.
// The last block does the work, so that in a cluster its rank is not zero.
template <Form kForm>
__global__ void load_and_multiply(const __grid_constant__ CUtensorMap map, int first_row,
                                  float* out) {
  if (blockIdx.x + 1 < gridDim.x) return;
  auto& shared = gpu::shared_storage<Shared>();
  if (threadIdx.x == 0) {
    shared.arrived.init(1);
    ptx::fence_for_async_reads();
    shared.arrived.arrive_expecting(2 * sizeof(Tile));
    for (int panel = 0; panel < kSize / Tile::kPanelColumns; ++panel) {
      const int column = panel * Tile::kPanelColumns;
      const int offset = panel * Tile::kPanelBytes;
      ptx::load_box(ptx::shared_address(&shared.a) + offset, map, shared.arrived, column, first_row,
                    0, 0);
      ptx::load_box(ptx::shared_address(&shared.b) + offset, map, shared.arrived, column, 0, 1, 0);
    }
  }
  __syncthreads();
  shared.arrived.wait(0);
  if constexpr (kForm == Form::kTile) {
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      gpu::unpack_vector<kType>(shared.a.chunk(threadIdx.x, chunk),
                                out + threadIdx.x * kSize + 8 * chunk);
    }
  } else {
    float d[kSize / 2] = {};
    multiply<kForm>(shared, d);
#pragma unroll
    for (int value = 0; value < kSize / 2; ++value) {
      const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * (value / 2 % 2);
      out[row * kSize + 8 * (value / 4) + 2 * (threadIdx.x % 4) + value % 2] = d[value];
    }
  }
}

class Ptx : public testing::Test {
 protected:
  void SetUp() override {
    try {
      if (gpu::device_info(Device::cuda()).compute_capability != 90) GTEST_SKIP() << "not Hopper";
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
    std::mt19937 random(1);
    for (uint16_t& bits : host_) bits = float_to_bfloat16(static_cast<int>(random() % 17) - 8);
    gpu::check_cuda(cudaMalloc(&input_, host_.size() * sizeof(uint16_t)));
    gpu::check_cuda(cudaMalloc(&output_, kSize * kSize * sizeof(float)));
    gpu::check_cuda(
        cudaMemcpy(input_, host_.data(), host_.size() * sizeof(uint16_t), cudaMemcpyDefault));
  }

  void TearDown() override {
    cudaFree(input_);
    cudaFree(output_);
  }

  // The input is [token, head, channel].
  float element(int head, int row, int column) const {
    return row < 0 || row >= kSize ? 0
                                   : bfloat16_to_float(host_[(2 * row + head) * kSize + column]);
  }

  template <Form kForm>
  std::vector<float> run(int first_row, int rows, unsigned cluster_blocks = 1) {
    const auto map =
        gpu::make_tensor_map({input_, {kSize, kSize, 2, 1}, {2 * kSize, kSize, 0}}, kSize);
    const Context context{Device::cuda()};
    const gpu::HopperLaunch launch(
        context, {cluster_blocks, ptx::kWarpgroupThreads, sizeof(Shared)}, false, cluster_blocks);
    gpu::allow_shared_bytes(context, load_and_multiply<kForm>, sizeof(Shared));
    gpu::check_cuda(cudaLaunchKernelEx(launch.config(), load_and_multiply<kForm>, map.value(),
                                       first_row, output_));
    std::vector<float> result(rows * kSize);
    gpu::check_cuda(
        cudaMemcpy(result.data(), output_, result.size() * sizeof(float), cudaMemcpyDefault));
    return result;
  }

  std::vector<float> product(bool transposed_b) const {
    std::vector<float> result(kProductRows * kSize);
    for (int at = 0; at < kProductRows * kSize; ++at) {
      for (int k = 0; k < kSize; ++k) {
        const int column = at % kSize;
        result[at] += element(0, at / kSize, k) *
                      (transposed_b ? element(1, k, column) : element(1, column, k));
      }
    }
    return result;
  }

 private:
  std::vector<uint16_t> host_ = std::vector<uint16_t>(2 * kSize * kSize);
  void* input_ = nullptr;
  float* output_ = nullptr;
};

TEST_F(Ptx, TmaSwizzlesAsTheTileDoesAndFillsBothEdgesWithZeros) {
  for (const int first_row : {0, -37, 50}) {
    std::vector<float> expected;
    for (int at = 0; at < kSize * kSize; ++at)
      expected.push_back(element(0, first_row + at / kSize, at % kSize));
    EXPECT_EQ(run<Form::kTile>(first_row, kSize), expected) << "from row " << first_row;
  }
}

TEST_F(Ptx, WgmmaWithAInSharedMemory) {
  EXPECT_EQ(run<Form::kSharedA>(0, kProductRows), product(false));
}
TEST_F(Ptx, WgmmaWithAInRegisters) {
  EXPECT_EQ(run<Form::kRegisterA>(0, kProductRows), product(false));
}
TEST_F(Ptx, WgmmaWithBTransposed) {
  EXPECT_EQ(run<Form::kTransposedB>(0, kProductRows), product(true));
}
TEST_F(Ptx, WgmmaWithBTransposedInACluster) {
  EXPECT_EQ(run<Form::kTransposedB>(0, kProductRows, 2), product(true));
}
TEST_F(Ptx, Mma) { EXPECT_EQ(run<Form::kMma>(0, kProductRows), product(false)); }
TEST_F(Ptx, MmaWithBTransposed) {
  EXPECT_EQ(run<Form::kMmaTransposedB>(0, kProductRows), product(true));
}

}  // namespace
}  // namespace skiptile
