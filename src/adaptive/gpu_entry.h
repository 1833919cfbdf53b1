// One batch entry on its way through a GPU's steps. The host never learns what they decide.
#pragma once

#include "adaptive/request.h"
#include "adaptive/sample/samples.h"

namespace skiptile::adaptive {

inline constexpr int kDigits = 3;  // of a rank, each found from a histogram
inline constexpr int kMostBins = 1 << 13;
inline constexpr int kFoldedChannels = 8;
inline constexpr int kPartProbes = 32;  // whose errors one block adds up

struct Decisions {
  Totals totals;     // outlast a chunk
  Sight sight;       // of the placed keys; with no keys, every later step ends at once
  Sight far_sight;   // without the near keys
  int length;        // for exact attention
  int first_key;     // that is real
  Rank threshold;    // stays 0 where exact is better
  uint32_t settled;  // not 0 once there is a threshold, or 16 bits must be kept
  uint32_t keeps_16_bits;
  float rounding;  // the error of 8 bits, if it has been measured
  int next_job;
  Rank digits;    // of the threshold, so far
  int64_t spent;  // on the ranks above those, in (query, key) pairs
  int64_t visible;
  double density;
  Level levels[kLevels];
  int64_t histograms[kDigits][kMostBins];
};

// Features are a row times `axes`, less `offsets`, times `factor`.
struct alignas(16) Projection {
  uint16_t axes[kFeatures][kMaxHeadDim];
  float offsets[kFeatures];
  float metric[kMaxHeadDim];  // for keys: the mean square of each channel of the scaled queries
  float factor;
};

struct alignas(32) HalfFeatures {
  uint32_t pairs[kFeatures / 2];
};

// What a probe has seen of some blocks. Slot l holds summary minus exact, over the blocks that are
// skipped at level l and taken at the next. The last holds the exact sums.
struct alignas(32) ProbeSums {
  float values[kLevels + 1][kFoldedChannels];
  float weights[kLevels + 1];
  float origin;
};

// A side is a head of q, or after those a head of k, or after those one of v.
struct GpuEntry : Task {
  Decisions* decisions;
  int* real_keys;   // null without a mask
  uint64_t* shown;  // for `sight`
  float* near_lse;
  // For the report.
  int* probe_tokens;  // [probes][heads]
  uint16_t* probe_q;
  uint16_t* probe_out;
  ErrorSums* error_parts;
  // Dense attention's workspace begins here, so it may not run while the others are in use.
  BlockLogs* logs;
  float* means;        // [sides][kMaxHeadDim]
  float* covariances;  // [sides of q and k][head_dim][head_dim]
  Projection* projections;
  HalfFeatures* features;  // this and the next three have each side's tokens from first_token()
  int* order;
  int* spare_order;
  uint16_t* bins;
  uint16_t* placed_k;  // [kv heads][placed_rows()][head_dim]
  uint16_t* placed_v;
  float* spreads;  // [kv heads][padded_blocks()]
  Rank* ranks;     // [heads][tiles][padded_blocks()]; 0 past the real blocks
  uint32_t* lists;
  ProbeSums* probe_sums;               // [heads][kProbes][probe_splits()]
  attention::QuantisedKeys quantised;  // of the placed keys; its summaries follow them

  SKIPTILE_HD int key_count() const { return decisions->sight.keys; }
  Pieces slabs() const { return Slab::cut(shape, 256 << 20); }
  SKIPTILE_HD int token_of(int head, int row) const {
    return causal ? row : order[first_token(head) + row];
  }
  SKIPTILE_HD int sorted_sides() const { return shape.heads + shape.kv_heads; }
  SKIPTILE_HD int64_t first_token(int side) const {
    const int query_sides = lesser(side, shape.heads);
    return int64_t{query_sides} * shape.queries + int64_t{side - query_sides} * shape.keys;
  }
  SKIPTILE_HD float* mean(int side) const { return means + int64_t{side} * kMaxHeadDim; }
  SKIPTILE_HD float* covariance(int side) const {
    return covariances + int64_t{side} * shape.head_dim * shape.head_dim;
  }

  SKIPTILE_HD int most_blocks() const { return ceil_div(shape.keys, kBlockKeys); }
  SKIPTILE_HD int list_words() const { return ceil_div(most_blocks(), attention::kWordBlocks); }
  SKIPTILE_HD int padded_blocks() const { return list_words() * attention::kWordBlocks; }
  SKIPTILE_HD int64_t list_count() const { return int64_t{shape.heads} * tiles().count(); }
  SKIPTILE_HD Rank* ranks_of(int head, int tile) const {
    return ranks + (int64_t{head} * tiles().count() + tile) * padded_blocks();
  }

  SKIPTILE_HD int first_summary() const { return most_blocks() * kBlockKeys; }
  SKIPTILE_HD int placed_rows() const { return first_summary() + most_blocks() * kBlockRuns; }
  SKIPTILE_HD Heads regrouped_keys() const { return placed(placed_k, shape.head_dim); }
  // A causal call leaves all tokens where they are.
  SKIPTILE_HD Heads placed_keys() const { return causal ? k : regrouped_keys(); }
  SKIPTILE_HD Heads placed_values() const { return causal ? v : placed(placed_v, shape.value_dim); }

  // Enough to fill an H100. It must not depend on the GPU, or the bits would.
  SKIPTILE_HD int probe_splits() const {
    return clamped((causal ? 264 : 132) / shape.heads, 1, 32);
  }

 private:
  SKIPTILE_HD Heads placed(uint16_t* data, int channels) const {
    Heads heads;
    heads.data = data;
    heads.token_stride = channels;
    heads.head_stride = int64_t{channels} * placed_rows();
    heads.vector_rows = true;
    return heads;
  }
};

struct GpuWorkspace {
  size_t bytes;
  Workspace for_dense;
};

// Cuts the arrays from `memory`, which may be null.
GpuWorkspace lay_out(GpuEntry& entry, const Request& request, void* memory);

// The q or the out of the report's probes.
Tensor probe_tensor(const Tensor& like, void* data);

}  // namespace skiptile::adaptive
