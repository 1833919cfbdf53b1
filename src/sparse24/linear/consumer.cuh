// A warpgroup of the Hopper kernel multiplies its bands of each stage with wgmma.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/sparse_wgmma.cuh"
#include "sparse24/linear/block.cuh"

namespace skiptile::sparse24 {

template <class T>
class Consumer {
 public:
  using Sums = typename T::Sums;

  __device__ Consumer(const Block<T>& block, int group)
      : block_(block),
        chunks_(T::kXBytes + group * T::kOwnBands * T::kChunkBytes),
        tells_teammate_(threadIdx.x % gpu::kWarpSize < block.schedule.team_blocks),
        teammate_empty_(ptx::peer_address(
            block.barriers.empty[0].address(),
            block.seat.split + (tells_teammate_ ? threadIdx.x % gpu::kWarpSize : 0))) {}

  __device__ __forceinline__ void multiply_tile(Sums& totals) {
    const int count = block_.end_chunk - block_.first_chunk;
    if constexpr (!T::kFp8) {
      multiply(count, totals);
    } else {
      Sums sums;
      for_each(totals, [](float& total, int, int) { total = 0; });
      // The second warpgroup is half a sum ahead, so one multiplies while the other adds.
      const int whole = block_.schedule.chunks_per_sum;
      int run = chunks_ > T::kXBytes ? (whole + 1) / 2 : whole;
      for (int left = count; left > 0; left -= run, run = whole) {
        multiply(lesser(left, run), sums);
        for_each(totals, [&](float& total, int band, int at) { total += sums[band][at]; });
      }
    }
  }

 private:
  template <class Body>
  __device__ __forceinline__ static void for_each(Sums& sums, const Body& body) {
#pragma unroll
    for (int band = 0; band < T::kOwnBands; ++band) {
#pragma unroll
      for (int at = 0; at < T::kTokens / 2; ++at) body(sums[band][at], band, at);
    }
  }

  // Each step has nibbles of its own, so that they load while the other's products run.
  __device__ __forceinline__ void multiply(int count, Sums& sums) {
    uint32_t nibbles[GpuLayout::kSteps][T::kOwnBands];
    uint32_t previous = 0;
    // The first product ignores these zeros, but without them CUDA 12 serialises every wgmma.
    for_each(sums, [](float& sum, int, int) { sum = 0; });
#pragma unroll
    for (auto& band : sums) ptx::pin(band);
#pragma unroll 1
    for (int done = 0; done < count; ++done) {
      block_.barriers.full[position_.stage].wait(position_.parity);
      issue(0, done, nibbles[0], sums);
      ptx::wgmma_wait<1>();
      if (done > 0) release(previous);
      issue(1, 1, nibbles[1], sums);
      previous = position_.stage;
      position_.advance(block_.schedule.stages);
      ptx::wgmma_wait<1>();
    }
    ptx::wgmma_wait<0>();
#pragma unroll
    for (auto& band : sums) ptx::pin(band);
    release(previous);
  }

  __device__ __forceinline__ void issue(int step, int accumulate, uint32_t (&nibbles)[T::kOwnBands],
                                        Sums& sums) {
    const uint32_t stage = block_.stage(position_.stage);
    const uint64_t x = ptx::MatrixDescriptor(stage).at(64 * step);
    const auto chunk = [&](int band) { return stage + chunks_ + band * T::kChunkBytes; };
#pragma unroll
    for (int band = 0; band < T::kOwnBands; ++band) nibbles[band] = reader_.read(chunk(band), step);
    ptx::wgmma_fence();
#pragma unroll
    for (int band = 0; band < T::kOwnBands; ++band) {
      const uint64_t values =
          ptx::kept_values_descriptor(chunk(band) + step * GpuLayout::kStepValueBytes);
      ptx::sparse_wgmma<T::kType>(sums[band], values, x, nibbles[band], accumulate);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void release(uint32_t stage) const {
    if (tells_teammate_) ptx::arrive_at_peer(teammate_empty_ + stage * sizeof(ptx::Barrier));
  }

  const Block<T>& block_;
  const NibbleReader<T::kType> reader_;
  const uint32_t chunks_;  // this warpgroup's, in a stage
  const bool tells_teammate_;
  const uint32_t teammate_empty_;
  ptx::RingPosition<> position_;
};

}  // namespace skiptile::sparse24
