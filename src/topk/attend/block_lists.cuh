// The block lists of a tile's tokens in shared memory: sorted, and then merged by one warp.
#pragma once

#include "attention/softmax/softmax.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "topk/attend/attend.h"

namespace skiptile::topk {

// Blocks of whole pieces are few enough for entries of 16 bits.
template <class Entry>
inline constexpr Entry kNoBlock = static_cast<Entry>(-1);

// A power of two, for the sorting network.
SKIPTILE_HD int list_capacity(int count) {
  int capacity = gpu::kWarpSize;
  while (capacity < count) capacity *= 2;
  return capacity;
}

// With a word to spare, so that the same entry of each list has a bank of its own.
SKIPTILE_HD int list_pitch(int count) { return list_capacity(count) + 2; }

// A bitonic sort by one warp.
template <class Entry>
__device__ __forceinline__ void sort_list(Entry* list, int capacity) {
  for (int run = 2; run <= capacity; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      for (int at = engine::lane_index(); at < capacity; at += gpu::kWarpSize) {
        if (at & distance) continue;
        const Entry first = list[at];
        const Entry second = list[at + distance];
        if ((first > second) == ((at & run) == 0)) {
          list[at] = second;
          list[at + distance] = first;
        }
      }
      __syncwarp();
    }
  }
}

// Its first line, which is all of a short list.
__device__ __forceinline__ void prefetch_list(const BlockLists& lists, int kv_head, int row) {
  if (lists.count > 0) ptx::prefetch_to_l2(lists.entries.address(kv_head, row));
}

// A warp reads one token's list, and returns how many of its entries count. They come first, in
// order. None count if one of them, or a page, is out of range.
template <class Entry>
__device__ __forceinline__ int read_list(const AttendParams& params, const QueryTile& tile,
                                         int token, int kv_head, Entry* list) {
  static_assert(kPageParts == gpu::kWarpSize, "each lane reads one");
  const bool has_pages = params.bad_pages == nullptr ||
                         params.bad_pages[tile.sequence * kPageParts + engine::lane_index()] == 0;
  const int row = tile.first_row + token;
  const int position = tile.first_position + token;
  const int capacity = list_capacity(params.lists.count);
  const int own = position < 0 ? -1 : params.rules.block.quotient(position);
  int64_t bad = -1;
  int count = 0;
#pragma unroll 4
  for (int at = engine::lane_index(); at < capacity; at += gpu::kWarpSize) {
    const int64_t block =
        at < params.lists.count ? params.lists.entries.index(kv_head, row, at) : -1;
    if (!params.is_entry(block)) bad = block;
    const bool counts = block >= 0 && block <= own;
    list[at] = counts ? block : kNoBlock<Entry>;
    count += counts;
  }
  const bool good = params.accept(bad, kv_head, row) && has_pages;
  __syncwarp();
  bool sorted = true;
  for (int at = engine::lane_index(); at + 1 < capacity; at += gpu::kWarpSize)
    sorted &= list[at] <= list[at + 1];
  if (!__all_sync(gpu::kAllLanes, sorted)) sort_list(list, capacity);
  return __all_sync(gpu::kAllLanes, good) ? __reduce_add_sync(gpu::kAllLanes, count) : 0;
}

// Walks the union of the lists in rising order. Each lane follows a part of one token's list.
class ListMerger {
 public:
  __device__ ListMerger(const uint16_t* list, int begin, int end)
      : list_(list), at_(begin), end_(end) {
    while (at_ > 0 && at_ < end_ && list_[at_] == list_[at_ - 1]) ++at_;  // an earlier part has it
    head_ = read();
    following_ = read();
  }

  // Gives the next block, and the lanes whose lists hold it.
  __device__ __forceinline__ bool next(int& block, uint32_t& lanes) {
    do {
      block = __reduce_min_sync(gpu::kAllLanes, head_);
      if (block == kNoBlock<uint16_t>) return false;
      lanes = __ballot_sync(gpu::kAllLanes, head_ == block);
      if (head_ == block) {
        head_ = following_;
        following_ = read();
      }
    } while (block == last_);
    last_ = block;
    return true;
  }

 private:
  __device__ __forceinline__ int read() { return at_ < end_ ? list_[at_++] : kNoBlock<uint16_t>; }

  const uint16_t* list_;
  int at_;
  int end_;
  int head_;
  int following_;  // so that no step waits for shared memory
  int last_ = -1;
};

}  // namespace skiptile::topk
