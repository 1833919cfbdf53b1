// Plans follow from shapes alone, so a workspace's size does not depend on the GPU.
#include <algorithm>
#include <bit>

#include "cpu/threads.h"
#include "topk/attend/attend.h"
#include "topk/select/select.h"

namespace skiptile::topk {
namespace {

constexpr int64_t kMultiprocessors = 132;  // an H100's
constexpr int64_t kChunkBytes = int64_t{256} << 20;
constexpr int64_t kWorkspaceBytes = int64_t{960} << 20;  // what long prompts try to stay within
constexpr int kMaxSplits = 64;
constexpr int kMaxResident = 4;

}  // namespace

SelectPlan::SelectPlan(const Problem& problem, Device device) {
  const bool needs_scores = problem.indexer != Indexer::kNone ||
                            Choice(problem.rules, problem.longest_k - 1).needs_scores();
  if (needs_scores) {
    pitch = round_up(std::max(problem.rules.windows_in(problem.longest_k), 1), kTileKeys);
    blocks = round_up(ceil_div(problem.longest_k, problem.rules.block.value()), 4);
  }
  if (!device.is_cuda()) {
    slots = problem.slots(tile_rows);
    chunk_items = cpu::thread_count();
    item_floats = int64_t{1 + kCpuHeads} * pitch + std::max(pitch, blocks);
    return;
  }

  group_shift = std::bit_width(static_cast<unsigned>(problem.group - 1));
  tile_rows = std::clamp(problem.longest_q, 1, kColumns >> group_shift);
  slots = problem.slots(tile_rows);
  const int64_t items = std::max<int64_t>(int64_t{slots} * problem.shape.kv_heads, 1);
  chunk_items = static_cast<int>(std::min<int64_t>(items, kMaxInt32 / tile_rows / kMaxSplits));
  if (!needs_scores) return;

  const int pairs = tile_rows << group_shift;
  if (pairs <= kMaxKeptPairs) kept_pairs = round_up(pairs, 16);
  // Long splits pay for loading the queries; short ones fill the GPU when queries are few.
  const int64_t resident = (kept_pairs > 0 ? 4 : 2) * kMultiprocessors;
  const int64_t filling =
      std::clamp<int64_t>(pitch * items / resident, 128, kept_pairs > 0 ? 512 : kMaxSplitKeys);
  const int wanted = std::max(static_cast<int>(filling), ceil_div(pitch, kMaxSplits));
  split_keys = std::min(round_up(wanted, kTileKeys), kMaxSplitKeys);
  splits = ceil_div(pitch, split_keys);
  item_floats = int64_t{kept_pairs} * pitch +
                int64_t{tile_rows} * (pitch + (blocks > kSharedCandidates ? blocks : 0)) +
                int64_t{splits} * columns();
  const int64_t lists_and_keys =
      problem.shape.kv_heads * (int64_t{4} * problem.rows * problem.rules.topk +
                                int64_t{2} * pitch * problem.shape.head_dim);
  const int64_t chunk_bytes =
      std::clamp(kWorkspaceBytes - lists_and_keys, kChunkBytes / 2, kChunkBytes);
  chunk_items =
      static_cast<int>(std::clamp<int64_t>(chunk_bytes / 4 / item_floats, 1, chunk_items));
}

AttendPlan::AttendPlan(const Problem& problem, Device device) {
  if (device.is_cuda()) {
    const auto group = static_cast<unsigned>(problem.group);
    padded_group =
        static_cast<int>(group > 16 ? round_up(group, 16) : std::max(std::bit_ceil(group), 4U));
    // The loader gives each token one of its lanes.
    tile_rows = std::min(16 * kConsumerWarps / padded_group, 32);
    warps = 1 + ceil_div(std::clamp(problem.longest_q, 1, tile_rows) * padded_group, 16);
  }
  slots = problem.slots(tile_rows);
  if (!device.is_cuda() || slots == 0) return;
  // One warp cannot multiply as fast as its multiprocessor loads.
  resident = std::min((kConsumerWarps + 1) / warps, kMaxResident);
  const int64_t wanted = kMultiprocessors * resident / (int64_t{slots} * problem.shape.kv_heads);
  const int blocks = ceil_div(problem.longest_k, problem.rules.block.value());
  const int most = std::clamp(std::min(problem.rules.topk, blocks) / 2, 1, AttendPlan::kMaxSplits);
  splits = static_cast<int>(std::clamp<int64_t>(wanted, 1, most));
  if (splits == 1) return;
  partial_rows = int64_t{problem.rows} * problem.shape.heads * splits;
  bytes = partial_rows * (problem.shape.head_dim + 2) * sizeof(float);  // with each LogSum
}

}  // namespace skiptile::topk
