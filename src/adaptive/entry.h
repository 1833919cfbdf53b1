// One batch entry on its way through the CPU's steps.
#pragma once

#include "adaptive/request.h"
#include "adaptive/sample/samples.h"
#include "core/isa.h"

namespace skiptile::adaptive {

inline constexpr int kHistogramBins = 1 << 16;

struct Token {
  float features[kFeatures];
  float position;  // along the axis of its group
  int index;       // in q or k
};

struct Probe {
  double squared_norm;  // of the exact output
  double squared_errors[kLevels];
};

// The workspace. Arrays have room for all keys, and their first dimension counts heads.
struct Buffers {
  int* real_keys;
  float* moments;  // [heads + kv heads][head_dim + 1][head_dim]: a covariance, then the mean
  Token* queries;  // in the regrouped order, like everything below
  Token* keys;
  char* placed_k;  // [kv heads][keys, then summaries][head_dim]
  char* placed_v;
  float* spreads;   // [kv heads][blocks]: the part of a score that no query changes
  Rank* ranks;      // [heads][tiles][blocks]
  uint64_t* shown;  // for `sight`
  BlockLogs* logs;
  int64_t* histogram;
  Probe* probes;  // [heads][kReportProbes]
  attention::QuantisedKeys quantised;
  float* near_lse;
};

struct Outcome {
  Rank threshold = 0;
  double density = 1;
  ErrorSums errors{};
};

struct Entry : Task, Buffers {
  int real_count = 0;  // of keys
  Sight sight{};       // of the placed keys
  double visible_pairs = 0;
  float rounding = 0;          // the error of 8 bits, if it has been measured
  Outcome* outcome = nullptr;  // its threshold stays 0, and `out` unwritten, where exact is better

  Pieces slabs() const { return Slab::cut(shape, 16 << 20); }
  SKIPTILE_HD Pieces blocks() const { return {sight.keys, kBlockKeys}; }
  SKIPTILE_HD Pieces runs() const { return {real_count, kRunKeys}; }

  SKIPTILE_HD float* covariance(int flat_head) const {
    return moments + int64_t{flat_head} * (shape.head_dim + 1) * shape.head_dim;
  }
  SKIPTILE_HD float* mean(int flat_head) const {
    return covariance(flat_head) + int64_t{shape.head_dim} * shape.head_dim;
  }
  SKIPTILE_HD Token* queries_of(int head) const { return queries + int64_t{head} * shape.queries; }
  SKIPTILE_HD Token* keys_of(int kv_head) const { return keys + int64_t{kv_head} * real_count; }
  SKIPTILE_HD float* spreads_of(int kv_head) const {
    return spreads + int64_t{kv_head} * blocks().count();
  }
  SKIPTILE_HD Probe* probes_of(int head) const { return probes + int64_t{head} * kReportProbes; }
  SKIPTILE_HD Rank* ranks_of(int head, int tile) const {
    return ranks + (int64_t{head} * tiles().count() + tile) * blocks().count();
  }

  // Where a run's summary stands among the placed keys.
  SKIPTILE_HD int summary_row(int run) const { return real_count + run; }
  // A causal call leaves all tokens where they are.
  SKIPTILE_HD Heads placed_keys() const { return causal ? k : placed(placed_k, shape.head_dim); }
  SKIPTILE_HD Heads placed_values() const { return causal ? v : placed(placed_v, shape.value_dim); }
  SKIPTILE_HD int token_of(int head, int row) const {
    return causal ? row : queries_of(head)[row].index;
  }

  SKIPTILE_HD attention::RowPlace query_place(int head, int row) const {
    return {q.offset(0, token_of(head, row), head), true};
  }

 private:
  SKIPTILE_HD Heads placed(char* data, int channels) const {
    Heads heads;
    heads.data = data;
    heads.token_stride = channels;
    heads.head_stride = int64_t{channels} * summary_row(runs().count());
    return heads;
  }
};

template <Isa>
void run_cpu(const Entry& entry);

}  // namespace skiptile::adaptive
