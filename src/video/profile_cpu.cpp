#include "attention/forward/query_block.h"
#include "core/paging.h"
#include "cpu/threads.h"
#include "video/profile.h"

namespace skiptile::video {
namespace {

using attention::Interval;
using attention::Ints;
using attention::kCpuBlockKeys;
using attention::QueryBlock;

// One block of samples over one split of the keys, in all three ways.
class SampleBlock {
 public:
  SampleBlock(const ProfileParams& params, int flat_head, int first_sample)
      : params_(params),
        flat_head_(flat_head),
        batch_(flat_head / params.shape.heads),
        first_sample_(first_sample) {
    const auto token_of = [&](int row) { return params.token_of(first_sample + row); };
    for (int way = 0; way < kWays; ++way) {
      ways_[way].start(params, [&](int row) {
        const int token = token_of(row);
        return attention::RowPlace{params.q.offset(batch_, token, flat_head % params.shape.heads),
                                   token >= 0};
      });
      for (int row = 0; row < QueryBlock::kRows; ++row) {
        indices_[way][row / cpu::kLanes][row % cpu::kLanes] = params.band_index(way, token_of(row));
      }
    }
  }

  void run(int split) {
    const auto [text, video] = params_.keys_of(batch_, split);
    attend(text, false);
    attend(video, true);
    const int rows = lesser(QueryBlock::kRows, params_.size.samples - first_sample_);
    for (int way = 0; way < kWays; ++way) {
      for (int row = 0; row < rows; ++row) {
        const int64_t at = params_.row_of(flat_head_, way, first_sample_ + row, split);
        float* channels = params_.partials + at * params_.shape.head_dim;
        const attention::LogSum sum = ways_[way].read(row, channels);
        for (int channel = 0; channel < params_.shape.head_dim; ++channel) {
          channels[channel] *= sum.normaliser();
        }
        params_.log2_sums[at] =
            attention::LogSum{sum.origin * params_.log2_scale, sum.total}.log2();
      }
    }
  }

 private:
  void attend(Interval tokens, bool is_video) {
    const int kv_head = params_.shape.kv_head(flat_head_ % params_.shape.heads);
    const attention::BandMask& mask = params_.mask;
    for (int first = tokens.begin; first < tokens.end; first += kCpuBlockKeys) {
      keys_.load(params_, params_.k, params_.v, kv_head, lesser(kCpuBlockKeys, tokens.end - first),
                 [&](int row) {
                   return Paging::Slot{batch_, first + row};
                 });
      for (int way = 0; way < kWays; ++way) {
        ways_[way].attend(keys_, [&](int key, int part) {
          const int index = params_.band_index(way, first + key);
          if (!is_video || way == kDense || index < mask.sink) return ~Ints{};
          const Ints offset = index - indices_[way][part];
          return (offset < mask.half_width) & (offset > -mask.half_width);
        });
      }
    }
  }

  const ProfileParams& params_;
  int flat_head_;
  int batch_;
  int first_sample_;
  Ints indices_[kWays][QueryBlock::kVectors];
  QueryBlock ways_[kWays];
  attention::KeyBlock keys_;
};

void judge_head(const ProfileParams& params, int flat_head) {
  ProfileParams::Errors errors;
  for (int sample = 0; sample < params.size.samples; ++sample) {
    for (int way = 0; way < kWays; ++way) params.weigh_splits(flat_head, way, sample);
    for (int channel = 0; channel < params.shape.head_dim; ++channel) {
      params.add_errors(flat_head, sample, channel, errors);
    }
  }
  params.judge(flat_head, errors);
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const ProfileParams& params) {
  const int64_t heads = params.shape.all_heads();
  const int64_t blocks = ceil_div(params.size.samples, QueryBlock::kRows);
  const int64_t splits = params.size.splits;
  const int64_t cost = int64_t{params.size.split_keys} * params.shape.head_dim * QueryBlock::kRows;
  cpu::parallel_for_uneven(heads * splits * blocks, cost, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      SampleBlock(params, static_cast<int>(index / blocks / splits),
                  static_cast<int>(index % blocks) * QueryBlock::kRows)
          .run(static_cast<int>(index / blocks % splits));
    }
  });
  const auto head_bytes = static_cast<int64_t>(params.size.bytes) / heads;
  cpu::parallel_for(heads, head_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t head = begin; head < end; ++head) judge_head(params, static_cast<int>(head));
  });
}

}  // namespace skiptile::video
