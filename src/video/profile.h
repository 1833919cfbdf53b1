// The profile attends with a few sampled queries in three ways. Each split of the keys leaves
// partial outputs in the workspace, and a second step merges them and judges each head.
#pragma once

#include <cmath>

#include "attention/plan/masks.h"
#include "core/isa.h"
#include "video/token_order.h"

namespace skiptile::video {

enum Way { kDense, kSpatial, kTemporal, kWays };

struct ProfileSize {
  int samples = 0;
  int splits = 0;
  int split_keys =
      0;             // a multiple of 64; the splits cut the video, and the first takes the text too
  int64_t rows = 0;  // of partial outputs
  size_t bytes = 0;

  ProfileSize() = default;
  ProfileSize(const Tensor& q, const Layout& layout, int64_t wanted_samples);
};

struct ProfileParams : attention::Inputs {
  attention::BandMask mask;
  TokenOrder order;
  ProfileSize size;
  uint64_t seed;
  float* partials;   // [rows, head_dim], each normalised
  float* log2_sums;  // [rows]
  int32_t* kinds;
  int64_t kind_strides[2];

  // A sample's token, or -1 past the last sample. The hash is SplitMix64.
  SKIPTILE_HD int token_of(int sample) const {
    if (sample >= size.samples) return -1;
    const int64_t begin = int64_t{sample} * mask.local.size() / size.samples;
    const int64_t end = int64_t{sample + 1} * mask.local.size() / size.samples;
    uint64_t hash = seed + (sample + 1) * 0x9E3779B97F4A7C15ULL;
    hash = (hash ^ hash >> 30) * 0xBF58476D1CE4E5B9ULL;
    hash = (hash ^ hash >> 27) * 0x94D049BB133111EBULL;
    return mask.local.begin + static_cast<int>(begin + (hash ^ hash >> 31) % (end - begin));
  }

  // A video token's index among the video tokens, after that way's placement.
  SKIPTILE_HD int band_index(int way, int token) const {
    return (way == kTemporal ? order.placed(token) : token) - mask.local.begin;
  }

  struct SplitKeys {
    attention::Interval text;
    attention::Interval video;
  };

  // None for a batch entry with a bad length, whose heads then come out spatial.
  SKIPTILE_HD SplitKeys keys_of(int batch, int split) const {
    const int length = mask.global_lengths(batch);
    if (length < 0) return {};
    const int begin = mask.local.begin + split * size.split_keys;
    return {{mask.global.begin, mask.global.begin + (split == 0 ? length : 0)},
            {begin, lesser(begin + size.split_keys, mask.local.end)}};
  }

  SKIPTILE_HD int64_t row_of(int flat_head, int way, int sample, int split) const {
    return ((int64_t{flat_head} * kWays + way) * size.samples + sample) * size.splits + split;
  }

  // The share of a sample's output that each split holds, in place of its log2_sums.
  SKIPTILE_HD void weigh_splits(int flat_head, int way, int sample) const {
    float* sums = log2_sums + row_of(flat_head, way, sample, 0);
    using attention::LogSum;
    LogSum all = LogSum::empty();
    for (int split = 0; split < size.splits; ++split) all.add(LogSum::of_log(sums[split]));
    for (int split = 0; split < size.splits; ++split) {
      sums[split] = attention::fast_exp2(sums[split] - all.origin) * all.normaliser();
    }
  }

  struct Errors {
    float spatial = 0;
    float temporal = 0;
  };

  // Adds one element's squared errors against dense, once the splits are weighed.
  SKIPTILE_HD void add_errors(int flat_head, int sample, int channel, Errors& errors) const {
    float outputs[kWays] = {};
    for (int split = 0; split < size.splits; ++split) {
      for (int way = 0; way < kWays; ++way) {
        const int64_t row = row_of(flat_head, way, sample, split);
        outputs[way] += log2_sums[row] * partials[row * shape.head_dim + channel];
      }
    }
    const float spatial = outputs[kSpatial] - outputs[kDense];
    const float temporal = outputs[kTemporal] - outputs[kDense];
    errors.spatial += spatial * spatial;
    errors.temporal += temporal * temporal;
  }

  SKIPTILE_HD void judge(int flat_head, Errors errors) const {
    kinds[flat_head / shape.heads * kind_strides[0] + flat_head % shape.heads * kind_strides[1]] =
        errors.temporal < errors.spatial ? 1 : 0;
  }
};

void run_cuda(const Context& context, const ProfileParams& params);
template <Isa>
void run_cpu(const ProfileParams& params);

}  // namespace skiptile::video
