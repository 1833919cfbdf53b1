// Hopper's clusters: blocks that run at once and reach each other's shared memory.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace skiptile::ptx {

// Where the block of that rank has what this one has at `address`.
__device__ __forceinline__ uint32_t peer_address(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

__device__ __forceinline__ void arrive_at_peer(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The bytes count towards a barrier of the same peer.
__device__ __forceinline__ void send_to_peer(uint32_t address, const float* four,
                                             uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(address), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(barrier)
      : "memory");
}

// Every thread of the cluster waits. That orders no memory but the barriers that this one has made.
__device__ __forceinline__ void meet_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;"
      " barrier.cluster.wait;" ::
          : "memory");
}

}  // namespace skiptile::ptx
