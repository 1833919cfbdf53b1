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

__device__ __forceinline__ float4 load_from_peer(uint32_t address) {
  float4 values;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
               : "r"(address)
               : "memory");
  return values;
}

// Every thread of the cluster waits, and then sees the others' writes.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same wait, which orders no memory but that of the barriers which this thread has made.
__device__ __forceinline__ void meet_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;"
      " barrier.cluster.wait;" ::
          : "memory");
}

}  // namespace skiptile::ptx
