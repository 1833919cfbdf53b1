// Scores every key from the sketch, and picks the best runs of 16 for each kv head.
#pragma once

#include "adaptive/sketch/layout.h"
#include "core/isa.h"

namespace skiptile::adaptive {

inline constexpr int kPickKeys = 16;
inline constexpr int kRunPicks = kSketchKeys / kPickKeys;
inline constexpr int kRecentKeys = 128;  // always picked, like the first real key
inline constexpr int kLeastPicks = kRecentKeys / kPickKeys + 2;
inline constexpr int kMostNewTokens = 64;
inline constexpr int kScoreRows = 8;  // that a warp multiplies at once
inline constexpr int kScoreWarps = 4;
inline constexpr uint32_t kAlwaysPicked = 0x7fffffff;

// A unit is a kv head of a sequence. Its rows are the new tokens by the heads of its group.
struct PickParams : attention::Inputs {
  SketchView sketch;
  Paging paging;
  IndexView mask;  // [batch, 1, 1, mask_keys]
  int mask_keys = 0;
  int pick_count = 0;
  int parts = 0;  // blocks of a GPU that share a unit's runs
  // The workspace.
  float* logs;              // [units][candidates()][padded_rows()]: of the sums of weights
  attention::LogSum* sums;  // [units][padded_rows()][parts x kScoreWarps]
  uint32_t* scores;         // [units][candidates()]
  Paging::Slot* picks;      // [units][pick_count]
  int* picked_lengths;      // [batch]
  uint8_t* picked_mask;     // [batch][heads][pick_count x kPickKeys]

  SKIPTILE_HD int units() const { return shape.batch * shape.kv_heads; }
  SKIPTILE_HD int rows() const { return shape.queries * shape.group(); }
  SKIPTILE_HD int padded_rows() const { return round_up(rows(), 4); }
  SKIPTILE_HD int candidates() const { return paging.capacity / kPickKeys; }
  SKIPTILE_HD bool picks_all(int length) const { return length <= pick_count * kPickKeys; }

  // The sign of the logits' scale, and the scale of e4m3 pages.
  SKIPTILE_HD float query_factor(int unit) const {
    return (negate_q ? -1.0F : 1.0F) * k_scale(unit % shape.kv_heads);
  }
  SKIPTILE_HD int64_t query_offset(int unit, int row) const {
    const int head = unit % shape.kv_heads * shape.group() + row % shape.group();
    return q.offset(unit / shape.kv_heads, row / shape.group(), head);
  }
  SKIPTILE_HD float* logs_of(int unit, int candidate) const {
    return logs + (int64_t{unit} * candidates() + candidate) * padded_rows();
  }
  SKIPTILE_HD attention::LogSum* sums_of(int unit, int row) const {
    return sums + (int64_t{unit} * padded_rows() + row) * parts * kScoreWarps;
  }
  SKIPTILE_HD Paging::Slot* picks_of(int unit) const { return picks + int64_t{unit} * pick_count; }
  SKIPTILE_HD bool shows(int sequence, int key) const {
    return !mask.present() || (key < mask_keys && *mask.address(sequence, 0, 0, key) != 0);
  }

  SKIPTILE_HD static bool is_recent(int candidate, int length) {
    return (candidate + 1) * kPickKeys > length - kRecentKeys;
  }

  // Stores the `index`-th pick of a unit.
  SKIPTILE_HD void store_pick(int unit, int index, int candidate) const {
    const int sequence = unit / shape.kv_heads;
    picks_of(unit)[index] = paging.slot(sequence, candidate * kPickKeys);
    if (!mask.present()) return;
    struct alignas(kPickKeys) Flags {
      uint8_t shown[kPickKeys];
    } flags;
    SKIPTILE_UNROLL
    for (int at = 0; at < kPickKeys; ++at) {
      flags.shown[at] = shows(sequence, candidate * kPickKeys + at) ? 1 : 0;
    }
    for (int64_t head = int64_t{unit} * shape.group(); head < (unit + 1LL) * shape.group();
         ++head) {
      reinterpret_cast<Flags*>(picked_mask)[head * pick_count + index] = flags;
    }
  }
  // The last pick ends the sequence, and may be short.
  SKIPTILE_HD int picked_length(int length) const {
    return picks_all(length) ? length : pick_count * kPickKeys - (-length & (kPickKeys - 1));
  }
};

void run_cuda(const Context& context, const PickParams& params);
void launch_scores(const Context& context, const PickParams& params);
template <Isa>
void run_cpu(const PickParams& params);

}  // namespace skiptile::adaptive
