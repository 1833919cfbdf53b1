// A warp's 32 samples, in registers, against a stream of keys that the block loads together.
#pragma once

#include "adaptive/steps.cuh"
#include "cuda/warp.cuh"

namespace skiptile::adaptive {

inline constexpr int kSampleWarps = 4;
inline constexpr int kSampleThreads = kSampleWarps * kWarpSize;
inline constexpr int kSampleStacks = 2;
inline constexpr int kWarpSamples = 16 * kSampleStacks;
// Half a box at a time leaves few enough logits for three blocks' registers.
inline constexpr int kStepKeys = kBlockKeys / 2;
inline constexpr int kStepLogits = kStepKeys / 2;

template <int kColumns>
union SampleStorage {
  gpu::SwizzledTile<kSampleWarps * kWarpSamples, kColumns> samples;  // on their way to registers
  gpu::SwizzledTile<kStepKeys, kColumns> keys[2][2];
};

template <DType kType, int kColumns>
class SampleWarp {
 public:
  attention::WarpAttention<kType, kColumns, kSampleStacks, kStepKeys> products;

  // The warp's rows of `shared.samples` must have been filled.
  __device__ __forceinline__ explicit SampleWarp(SampleStorage<kColumns>& shared)
      : shared_(shared) {
#pragma unroll
    for (int stack = 0; stack < kSampleStacks; ++stack) {
      const int row = threadIdx.x / kWarpSize * kWarpSamples + 16 * stack + lane_index() % 16;
#pragma unroll
      for (int step = 0; step < kColumns / 16; ++step) {
        const uint4& chunk = shared.samples.chunk(row, 2 * step + lane_index() / 16);
        ptx::load_matrices(samples_[stack][step], ptx::shared_address(&chunk));
      }
    }
  }

  // Calls on_step(box, step) with the logits of each half of a box, and then on_box(box). The boxes
  // count from row `keys.begin` of a head, and read as zeros from `keys.end` on.
  template <class OnStep, class OnBox>
  __device__ __forceinline__ void pass(const attention::HeadRows& head, Interval keys,
                                       OnStep on_step, OnBox on_box) {
    const int boxes = ceil_div(keys.size(), kBlockKeys);
    const auto load = [&](int box) {
      constexpr int kChunks = kColumns / 8;
      const Heads& tensor = head.tensor;
      const int first = keys.begin + box * kBlockKeys;
      const unsigned thread = gpu::fresh_thread_index();
      const int chunk = thread % kChunks;
      const int rows = 8 * chunk < head.head_dim ? keys.end - first : 0;
      const uint16_t* from =
          static_cast<const uint16_t*>(tensor.data) + tensor.offset(0, first, head.head);
#pragma unroll 1
      for (int row = thread / kChunks; row < kStepKeys; row += kSampleThreads / kChunks) {
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          uint4& to = shared_.keys[box % 2][step].chunk(row, chunk);
          const uint16_t* key = from + (step * kStepKeys + row) * tensor.token_stride;
          const bool exists = step * kStepKeys + row < rows;
          if (tensor.vector_rows) {
            ptx::copy_async(ptx::shared_address(&to), key + 8 * chunk, exists);
          } else {
            to = exists ? read_strided_chunk(key, tensor.channel_stride, chunk) : uint4{};
          }
        }
      }
    };
    __syncthreads();
    load(0);
#pragma unroll 1
    for (int box = 0; box < boxes; ++box) {
      attention::await_tile();
      if (box + 1 < boxes) load(box + 1);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        products.multiply_keys(shared_.keys[box % 2][step], [&](uint32_t* a, int stack, int at) {
#pragma unroll
          for (int part = 0; part < 4; ++part) a[part] = samples_[stack][at][part];
        });
        on_step(box, step);
      }
      on_box(box);
    }
  }

 private:
  SampleStorage<kColumns>& shared_;
  uint32_t samples_[kSampleStacks][kColumns / 16][4];
};

}  // namespace skiptile::adaptive
