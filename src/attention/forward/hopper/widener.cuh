// A warpgroup that widens each tile of e4m3 pages where it lies, so that the consumers see fp16.
// That takes one instruction for two elements and is exact. So q becomes fp16 too, whatever it was.
#pragma once

#include "attention/forward/hopper/storage.cuh"
#include "cuda/bytes.cuh"

namespace skiptile::attention::hopper {

// Turns a warp's 16 rows of q into fp16, where they lie. Each is scaled by a power of two to fit,
// and `factors` receives what its products must be multiplied by.
template <int kRows, int kColumns>
__device__ __forceinline__ void fit_queries(const EngineParams& params, const Work& work,
                                            gpu::SwizzledTile<kRows, kColumns>& q, int first_row,
                                            float (&factors)[2]) {
  const float k_scale = params.k_scale(work.kv_head);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto for_pairs = [&](auto body) {
#pragma unroll 4
      for (int chunk = 0; chunk < kColumns / 8; ++chunk) {
        uint32_t& pair = reinterpret_cast<uint32_t*>(
            &q.chunk(first_row + row_of_half(half), chunk))[lane_index() % 4];
        body(pair, gpu::unpack_halves(params.dtype, pair));
      }
    };
    float largest = 0x1p-100F;
    for_pairs([&](uint32_t, float2 values) {
      largest = fmaxf(largest, fmaxf(fabsf(values.x), fabsf(values.y)));
    });
    const float unit =
        __uint_as_float(__float_as_uint(gpu::max_lanes<1, 4>(largest)) & 0x7f800000) * 0x1p-15F;
    const float inverse = __fdividef(1, unit);
    for_pairs([&](uint32_t& pair, float2 values) {
      pair = gpu::pack_halves<DType::kFloat16>(values.x * inverse, values.y * inverse);
    });
    factors[half] = unit * k_scale;
  }
  ptx::fence_for_async_reads();
  __syncwarp();
}

// A row is one warp's, which reads it before it writes it.
template <int kRows, int kColumns>
__device__ __forceinline__ void widen_tile(gpu::SwizzledTile<kRows, kColumns>& tile) {
  constexpr int kChunks = kColumns / 8;
  constexpr int kRowStep = kWarpgroupThreads / kChunks;
  constexpr int kHeld = 8;
  const int chunk = threadIdx.x % kChunks;
  const int own_row = threadIdx.x % kWarpgroupThreads / kChunks;
#pragma unroll 1
  for (int first = own_row; first < kRows; first += kHeld * kRowStep) {
    uint2 held[kHeld];
#pragma unroll
    for (int at = 0; at < kHeld; ++at) {
      held[at] = reinterpret_cast<uint2*>(&tile.chunk(first + at * kRowStep, chunk / 2))[chunk % 2];
    }
    __syncwarp();
#pragma unroll
    for (int at = 0; at < kHeld; ++at) {
      tile.chunk(first + at * kRowStep, chunk) = {
          gpu::float8_pair(held[at].x, 0), gpu::float8_pair(held[at].x, 1),
          gpu::float8_pair(held[at].y, 0), gpu::float8_pair(held[at].y, 1)};
    }
  }
}

template <class T>
__device__ __forceinline__ void widen_jobs(Storage<T>& shared) {
  static_assert(T::kKeyStages == T::kValueStages, "the rings move together");
  ptx::RingPosition<T::kKeyStages> at;
  const auto widen = [&](auto& ring, auto& tile) {
    ring.narrow[at.stage].wait(at.parity);
    widen_tile(tile);
    ptx::fence_for_async_reads();
    ring.full[at.stage].arrive();
  };
  for (JobPosition<T> slot;; slot.advance()) {
    Job& job = shared.jobs[slot.stage];
    job.planned.wait(slot.parity);
    if (job.key_tiles < 0) return;
#pragma unroll 1
    for (int left = job.key_tiles; left > 0; --left, at.advance()) {
      widen(shared.k_ring, shared.k[at.stage]);
      widen(shared.v_ring, shared.v[at.stage]);
    }
    job.done.arrive();
  }
}

}  // namespace skiptile::attention::hopper
