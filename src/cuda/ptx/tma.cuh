// Hopper's copy engine for tiles.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace skiptile::ptx {

// True in one lane of a converged warp. Unlike a test of the lane's number, it tells ptxas so.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// Copies one box of a 4-D tensor map. What lies outside the tensor, before it too, reads as zeros.
__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, Barrier& arrived,
                                         int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
      "l"(&map), "r"(arrived.address()), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// The same, for data that is read once and should be the first to leave L2.
__device__ __forceinline__ void stream_box(uint32_t to, const CUtensorMap& map, Barrier& arrived,
                                           int x, int y, int z, int w) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      " cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], policy; }" ::"r"(to),
      "l"(&map), "r"(arrived.address()), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(x), "r"(y), "r"(z), "r"(w));
}

// As load_box(), to that address and barrier in each block of the cluster with a bit in `blocks`.
__device__ __forceinline__ void share_box(uint32_t to, const CUtensorMap& map, Barrier& arrived,
                                          int x, int y, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, 0, 0}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(arrived.address()), "r"(x), "r"(y), "h"(blocks)
      : "memory");
}

// Copies a run of bytes. Both addresses and the size are multiples of 16.
__device__ __forceinline__ void load_run(uint32_t to, const void* from, int bytes,
                                         Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(arrived.address())
      : "memory");
}

__device__ __forceinline__ void prefetch_run(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Writes the part of a box that lies inside the tensor.
__device__ __forceinline__ void store_box(const CUtensorMap& map, uint32_t from, int x, int y,
                                          int z = 0, int w = 0) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
      " cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(from), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// Waits until this thread's stores have read their shared memory.
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace skiptile::ptx
