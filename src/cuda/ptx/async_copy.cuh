// cp.async: copies from global to shared memory that hold no registers while in flight.
#pragma once

#include <cstdint>

namespace skiptile::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint32_t load_shared(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

// 4 bytes if `wide` and else 2, without a branch. Zero, and no access, unless `read`.
__device__ __forceinline__ uint32_t load_half_or_word(const void* from, bool wide, bool read) {
  uint32_t bits = 0;
  asm volatile(
      "{ .reg .pred word, half; setp.ne.b32 word, %2, 0; setp.ne.b32 half, %3, 0;"
      " @word ld.global.nc.b32 %0, [%1]; @half ld.global.nc.u16 %0, [%1]; }"
      : "+r"(bits)
      : "l"(from), "r"(int{read && wide}), "r"(int{read && !wide}));
  return bits;
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// 16 bytes of an input that is read once, and so should be the first to leave L2.
__device__ __forceinline__ uint4 stream_vector(const void* from) {
  uint4 vector;
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      " ld.global.nc.L1::no_allocate.L2::cache_hint.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4], "
      "policy; }"
      : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
      : "l"(from));
  return vector;
}

// Copies 16 aligned bytes, or writes zeros and reads nothing.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool read = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(read ? 16 : 0)
               : "memory");
}

// The same for 8 bytes.
__device__ __forceinline__ void copy_half_async(uint32_t to, const void* from, bool read) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from),
               "r"(read ? 8 : 0)
               : "memory");
}

__device__ __forceinline__ void copy_word_async(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's committed groups are in flight.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace skiptile::ptx
