// Plans follow from shapes alone, so a workspace's size does not depend on the GPU.
#include <algorithm>
#include <bit>

#include "cpu/threads.h"
#include "topk/attend/attend.h"
#include "topk/attend/masked.h"
#include "topk/select/select.h"

namespace skiptile::topk {
namespace {

constexpr int64_t kMultiprocessors = 132;  // an H100's
constexpr int64_t kChunkBytes = int64_t{256} << 20;
constexpr int64_t kWorkspaceBytes = int64_t{960} << 20;  // what long prompts try to stay within
constexpr int64_t kMostChunkItems = 1 << 17;             // so that a grid holds their rows
constexpr int kMaxSplits = 64;
constexpr int kMaxResident = 4;
constexpr int kShortListKeys = 2048;
constexpr int kResidentLoneWarps = 7;
constexpr int kLeastLoneKeys = 64;  // of a split
constexpr int kMostTileRows = 32;   // a loader gives each token one of its lanes

// So that a warp's 16 pairs hold whole tokens, or a part of one.
int pad_group(unsigned group) {
  return static_cast<int>(group > 16 ? round_up(group, 16) : std::max(std::bit_ceil(group), 4U));
}

}  // namespace

KeySplits KeySplits::even(int keys, int most, int items, int resident) {
  constexpr int kStartKeys = 256;  // that loading the queries is worth
  KeySplits best;
  int64_t least = INT64_MAX;
  for (int count = 1; count <= most; ++count) {
    const int size = round_up(ceil_div(keys, count), SelectPlan::kWideTileKeys);
    const KeySplits splits{size, ceil_div(keys, size)};
    const int64_t time = ceil_div(int64_t{items} * splits.count, resident) * (size + kStartKeys);
    if (time >= least) continue;
    best = splits;
    least = time;
  }
  return best;
}

SelectPlan::SelectPlan(const Problem& problem, Device device, int coarse) {
  const BlockRules& rules = problem.rules;
  const bool is_indexed = problem.indexer != Indexer::kNone;
  if (problem.indexer == Indexer::kLogit) lists = problem.group;
  const bool needs_scores = is_indexed || Choice(rules, problem.longest_k - 1).needs_scores();
  if (needs_scores) size_rows(problem, problem.longest_k);
  if (!device.is_cuda()) {
    slots = problem.slots(tile_rows);
    chunk_items = cpu::thread_count();
    item_floats = int64_t{1 + kCpuHeads} * pitch + std::max(pitch, blocks);
    return;
  }

  if (problem.indexer == Indexer::kLogit && rules.step % kTileKeys == 0) {
    pooled_shift = std::countr_zero(static_cast<unsigned>(rules.step | kWideTileKeys));
  }
  group_shift = std::bit_width(static_cast<unsigned>(problem.group - 1));
  const int64_t fitting = kChunkBytes / 2 / 4 / std::max<int64_t>(token_floats(), 1);
  tile_rows = static_cast<int>(std::clamp<int64_t>(std::min<int64_t>(problem.longest_q, fitting), 1,
                                                   kColumns >> group_shift));
  slots = problem.slots(tile_rows);
  const int64_t items = std::max<int64_t>(int64_t{slots} * problem.shape.kv_heads, 1);
  chunk_items = static_cast<int>(std::min(items, kMostChunkItems));
  if (!needs_scores) return;

  const int pairs = tile_rows << group_shift;
  if (pairs <= kMaxKeptPairs && !is_indexed && problem.shape.head_dim <= kMaxTunedHeadDim) {
    kept_pairs = round_up(pairs, 16);
  }
  // Long splits pay for loading the queries; short ones fill the GPU when queries are few.
  const int64_t resident = (pairs <= kMaxKeptPairs ? 4 : 2) * kMultiprocessors;
  const int64_t filling = std::clamp<int64_t>(pitch * items / resident, kWideTileKeys,
                                              kept_pairs > 0 ? 512 : kMaxSplitKeys);
  const int wanted = is_indexed ? round_up(static_cast<int>(filling), kWarps << pooled_shift)
                                : std::max(static_cast<int>(filling), ceil_div(pitch, kMaxSplits));
  shares.keys = std::min(round_up(wanted, is_indexed ? kWideTileKeys : kTileKeys), kMaxSplitKeys);
  shares.count = ceil_div(pitch, shares.keys);
  // Coarse sums of kept logits have a kernel of their own, which should be a single wave.
  const int sum_keys = kept_pairs > 0 && coarse > 1 ? kCoarseSplitKeys : shares.keys;
  if (!is_indexed) sums = {sum_keys, ceil_div(ceil_div(pitch, coarse), sum_keys)};
  scores_at = sums.count * columns();
  item_floats = scores_at + tile_rows * token_floats() + int64_t{kept_pairs} * pitch;
  if (coarse > 1 && kept_pairs == 0) {
    const int span = rules.stride.value() * coarse;
    coarse_rows = problem.paged ? int64_t{problem.paging.batch} * (problem.paging.capacity / span)
                                : problem.shape.keys / span;
  }
  const int64_t lists_and_keys =
      is_indexed ? 0
                 : problem.shape.kv_heads * (int64_t{4} * problem.rows * rules.topk +
                                             2 * (pitch + coarse_rows) * problem.shape.head_dim);
  const int64_t chunk_bytes =
      std::clamp(kWorkspaceBytes - lists_and_keys, kChunkBytes / 2, kChunkBytes);
  chunk_items =
      static_cast<int>(std::clamp<int64_t>(chunk_bytes / 4 / item_floats, 1, chunk_items));
}

void SelectPlan::size_rows(const Problem& problem, int keys) {
  const int tile = problem.indexer == Indexer::kNone ? kTileKeys : kWideTileKeys;
  pitch = round_up(std::max(problem.rules.windows_in(keys), 1), tile);
  blocks = round_up(ceil_div(keys, problem.rules.block.value()), 4);
}

// Its rows of scores, and of ranks where shared memory may not hold them.
int64_t SelectPlan::token_floats() const {
  return round_up(int64_t{lists} * (row_floats() + (blocks > kSharedCandidates ? blocks : 0)), 4);
}

SelectPlan SelectPlan::for_chunk(const Problem& problem, int first_item) const {
  SelectPlan chunk = *this;
  const int kv_heads = problem.shape.kv_heads;
  if (problem.host_knows_lengths && pitch > 0) {
    const QueryTile longest = problem.tile(slot_of(first_item, kv_heads), tile_rows);
    chunk.size_rows(problem, std::max(longest.last_position() + 1, 1));
    chunk.shares.count = ceil_div(chunk.pitch, shares.keys);
    chunk.sums.count = std::min(sums.count, chunk.shares.count);
    chunk.item_floats =
        scores_at + tile_rows * chunk.token_floats() + int64_t{kept_pairs} * chunk.pitch;
    chunk.chunk_items =
        static_cast<int>(std::min(chunk_items * item_floats / chunk.item_floats, kMostChunkItems));
  }
  chunk.chunk_items = std::clamp(item_count(problem) - first_item, 0, chunk.chunk_items);
  return chunk;
}

int SelectPlan::item_count(const Problem& problem) const {
  const int skipped = problem.host_knows_lengths
                          ? std::max(problem.first_position - problem.tile(0, 1).first_position, 0)
                          : 0;
  return std::max(slots - skipped / tile_rows, 0) * problem.shape.kv_heads;
}

AttendPlan::AttendPlan(const Problem& problem, Device device, Branch branch) {
  const BlockRules& rules = problem.rules;
  const bool has_odd_pieces = rules.block.value() % kPieceKeys != 0 || problem.key_mask.present();
  alone =
      problem.shape.head_dim > kMaxTunedHeadDim || (branch == Branch::kSelected && has_odd_pieces);
  const auto group = static_cast<unsigned>(problem.group);
  if (device.is_cuda() && alone) {
    padded_group = static_cast<int>(round_up(group, 16));
    resident = kResidentLoneWarps / (padded_group / 16);
  } else if (device.is_cuda()) {
    padded_group = pad_group(group);
    // Short lists share little, and two blocks on a multiprocessor hide each other's start.
    const bool is_short = branch == Branch::kSelected && rules.dense_end() <= kShortListKeys;
    const int consumers = is_short ? kConsumerWarps / 2 : kConsumerWarps;
    tile_rows = std::min(16 * consumers / padded_group, kMostTileRows);
    warps = 1 + ceil_div(std::clamp(problem.longest_q, 1, tile_rows) * padded_group, 16);
    // One warp cannot multiply as fast as its multiprocessor loads.
    resident = std::min((kConsumerWarps + 1) / warps, kMaxResident);
  }
  slots = problem.slots(tile_rows);
  if (!device.is_cuda() || slots == 0) return;
  const int64_t wanted = kMultiprocessors * resident / (int64_t{slots} * problem.shape.kv_heads);
  const int64_t keys =
      branch == Branch::kCompressed
          ? rules.windows_in(problem.longest_k)
          : std::min<int64_t>(round_up(problem.longest_k, rules.block.value()), rules.dense_end());
  const int64_t least_keys = alone ? kLeastLoneKeys : 2 * std::max(rules.block.value(), kPieceKeys);
  const int64_t most = std::clamp<int64_t>(keys / least_keys, 1, AttendPlan::kMaxSplits);
  splits = static_cast<int>(std::clamp<int64_t>(wanted, 1, most));
  if (splits == 1) return;
  partial_rows = int64_t{problem.rows} * problem.shape.heads * splits;
  bytes = partial_rows * (problem.shape.head_dim + 2) * sizeof(float);  // with each LogSum
}

AttendPlan AttendPlan::for_warpgroups(const Problem& problem) {
  AttendPlan plan;
  plan.padded_group = pad_group(problem.group);
  plan.tile_rows = std::min(kWarpgroupPairs / plan.padded_group, kMostTileRows);
  plan.warps = 1 + plan.tile_rows * plan.padded_group / 16;
  plan.slots = problem.slots(plan.tile_rows);
  return plan;
}

// On Hopper, gathering a block for 16 pairs costs as much as 2.4 blocks of a dense pass. Where
// several tokens make up the 16, it gathers the blocks of them all.
int64_t masked_pass_end(const Problem& problem) {
  const BlockRules& rules = problem.rules;
  if (rules.block.value() % engine::kBlockKeys != 0) return 0;
  const double break_even = std::max(26.0 / problem.group, 2.4);
  int64_t end = static_cast<int64_t>(break_even * rules.topk) * rules.block.value();
  if (problem.host_knows_lengths && end < problem.longest_k) {
    // Near there either way costs the same, so the gathering gets whole waves of jobs.
    const int64_t rows = AttendPlan::for_warpgroups(problem).tile_rows;
    const int64_t wave = std::max<int64_t>(kMultiprocessors / problem.shape.kv_heads, 1) * rows;
    const int64_t tiles_end = problem.longest_k - problem.rows + round_up(problem.rows, rows);
    end = tiles_end - (tiles_end - end) / wave * wave;
  }
  return std::max<int64_t>(end, problem.dense_len);
}

}  // namespace skiptile::topk
