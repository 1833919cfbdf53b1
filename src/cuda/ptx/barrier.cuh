// Barriers in shared memory, and named barriers for a part of a block.
#pragma once

#include "cuda/ptx/async_copy.cuh"

namespace skiptile::ptx {

// Completes a phase when its arrivals, and the bytes that they announced, have all come.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // One arrival for the whole warp.
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }

  // Keeps the phase open until this thread's cp.async copies so far have landed.
  __device__ void hold_for_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Hopper only.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase of that parity. On a new barrier, parity 1 passes at once.
  __device__ void wait(uint32_t parity) {
    for (uint32_t tries = 0; !try_wait(parity); ++tries) {
      // A store to null ends the kernel. `trap` would too, but it makes ptxas ignore setmaxnreg.
      if (SKIPTILE_BOUNDED_WAITS && tries == kPatience) {
        asm volatile("st.global.u32 [%0], 0;" ::"l"(0LL));
      }
    }
  }

  // For a long wait, which should not take issue slots from other warps. Hopper only.
  __device__ void sleep_until(uint32_t parity) {
    constexpr uint32_t kNanoseconds = 1'000'000;
    for (uint32_t done = SKIPTILE_BOUNDED_WAITS; done == 0;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2, %3; selp.b32 %0, 1, 0, "
          "p; }"
          : "=r"(done)
          : "r"(address()), "r"(parity), "r"(kNanoseconds)
          : "memory");
    }
    if (SKIPTILE_BOUNDED_WAITS) wait(parity);
  }

  // The same where some delay does no harm: `sleep_until` wakes whenever any barrier moves.
  template <int kNanoseconds>
  __device__ void doze_until(uint32_t parity) {
#if SKIPTILE_BOUNDED_WAITS
    wait(parity);
#else
    for (uint32_t done;; __nanosleep(kNanoseconds)) {
      asm volatile(
          "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; "
          "}"
          : "=r"(done)
          : "r"(address()), "r"(parity)
          : "memory");
      if (done != 0) return;
    }
#endif
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  static constexpr uint32_t kPatience = 1 << 24;

  __device__ bool try_wait(uint32_t parity) {
    uint32_t done;
#if __CUDA_ARCH__ >= 900
#define SKIPTILE_WAIT "mbarrier.try_wait"
#else
#define SKIPTILE_WAIT "mbarrier.test_wait"
#endif
    asm volatile("{ .reg .pred p; " SKIPTILE_WAIT
                 ".parity.shared.b64 p, [%1], %2;"
                 " selp.b32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(address()), "r"(parity)
                 : "memory");
#undef SKIPTILE_WAIT
    return done != 0;
  }

  uint64_t state_;
};

// A position in a ring of buffers, and the parity of the lap.
template <int kStages = 0>
struct RingPosition {
  uint32_t stage = 0;
  uint32_t parity = 0;

  __device__ void advance(uint32_t stages = kStages) {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// Makes this thread's writes to shared memory visible to TMA and wgmma.
__device__ __forceinline__ void fence_for_async_reads() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void named_barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

}  // namespace skiptile::ptx
