#include <algorithm>
#include <new>

#include "adaptive/sketch/picks.h"
#include "cpu/convert.h"
#include "cpu/exp2.h"
#include "cpu/reduce.h"
#include "cpu/threads.h"

namespace skiptile::adaptive {
inline namespace SKIPTILE_ISA {
namespace {

using attention::kMaxHeadDim;
using attention::LogSum;
using attention::share_of;
using cpu::Floats;

constexpr int kVectors = kSketchKeys / cpu::kLanes;

// A run's codes, with its keys across the lanes.
struct Codes {
  alignas(64) float of_channel[kMaxHeadDim][kSketchKeys];
  float steps[kMaxHeadDim];
  float lows[kMaxHeadDim];

  Codes(SketchPanel* panels, int channels) {
    for (int first = 0; first < channels; first += kWordChannels) {
      SketchPanel& panel = panels[first / kPanelChannels];
      int words[kSketchKeys];
      for (int key = 0; key < kSketchKeys; ++key) {
        words[key] = static_cast<int>(panel.word(key, first % kPanelChannels));
      }
      for (int at = first; at < first + kWordChannels; ++at) {
        steps[at] = panel.step(at % kPanelChannels);
        lows[at] = bfloat16_to_float(panel.lows[at % kPanelChannels]);
        for (int key = 0; key < kSketchKeys; ++key) {
          of_channel[at][key] = static_cast<float>(words[key] >> SketchPanel::shift_of(at) & 3);
        }
      }
    }
  }
};

float log_of_sum(const float* exponents) {
  const float largest = *std::max_element(exponents, exponents + kPickKeys);
  if (largest == -kInfinity) return largest;
  Floats sums{};
  for (int at = 0; at < kPickKeys; at += cpu::kLanes) {
    sums += cpu::exp2(cpu::load<Floats>(exponents + at) - largest);
  }
  return largest + std::log2(cpu::sum_of(sums));
}

void score_run(const PickParams& params, int unit, int run, int length) {
  const int sequence = unit / params.shape.kv_heads;
  const int channels = params.shape.head_dim;
  const int first = run * kSketchKeys;
  const Codes codes(
      params.sketch.at(params.paging.slot(sequence, first), unit % params.shape.kv_heads),
      channels);
  bool shown[kSketchKeys];
  for (int key = 0; key < kSketchKeys; ++key) {
    shown[key] = first + key < length && params.shows(sequence, first + key);
  }
  const float scale = params.log2_scale * params.query_factor(unit);
  for (int row = 0; row < params.rows(); ++row) {
    float query[kMaxHeadDim];
    cpu::read_floats(params.q.data, params.dtype, params.query_offset(unit, row),
                     params.q.channel_stride, channels, query);
    Floats sums[kVectors] = {};
    float offset = 0;
    for (int at = 0; at < channels; ++at) {
      offset += query[at] * codes.lows[at];
      for (int64_t part = 0; part < kVectors; ++part) {
        sums[part] += query[at] * codes.steps[at] *
                      cpu::load<Floats>(codes.of_channel[at] + part * cpu::kLanes);
      }
    }
    float exponents[kSketchKeys];
    memcpy(exponents, sums, sizeof(exponents));
    for (int key = 0; key < kSketchKeys; ++key) {
      exponents[key] = shown[key] ? (exponents[key] + offset) * scale : -kInfinity;
    }
    for (int64_t pick = 0; pick < kRunPicks; ++pick) {
      params.logs_of(unit, run * kRunPicks + static_cast<int>(pick))[row] =
          log_of_sum(exponents + pick * kPickKeys);
    }
  }
}

void pick_best(const PickParams& params, int unit, int length) {
  const int count = ceil_div(length, kPickKeys);
  uint32_t* scores = params.scores + int64_t{unit} * params.candidates();
  std::fill_n(scores, count, 0);
  for (int row = 0; row < params.rows(); ++row) {
    LogSum sum = LogSum::empty();
    for (int at = 0; at < count; ++at) sum.add(LogSum::of_log(params.logs_of(unit, at)[row]));
    const float total = sum.log2();
    for (int at = 0; at < count; ++at) {
      const float share = share_of(params.logs_of(unit, at)[row], total);
      scores[at] = bits_as<uint32_t>(bits_as<float>(scores[at]) + share);
    }
  }
  int first_real = 0;
  while (first_real + 1 < count && params.logs_of(unit, first_real)[0] == -kInfinity) ++first_real;
  for (int at = 0; at < count; ++at) {
    if (at == first_real || PickParams::is_recent(at, length)) scores[at] = kAlwaysPicked;
  }
  // The logarithms have served, and make room for the order.
  float* room = params.logs_of(unit, 0);
  int* order = new (room) int[count];
  for (int at = 0; at < count; ++at) order[at] = at;
  std::nth_element(order, order + params.pick_count, order + count, [&](int a, int b) {
    return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
  });
  std::sort(order, order + params.pick_count);
  for (int index = 0; index < params.pick_count; ++index)
    params.store_pick(unit, index, order[index]);
}

}  // namespace
}  // namespace SKIPTILE_ISA

template <>
void run_cpu<cpu::kIsa>(const PickParams& params) {
  const int kv_heads = params.shape.kv_heads;
  for (int sequence = 0; sequence < params.shape.batch; ++sequence) {
    const int length = params.paging.length(sequence);
    params.picked_lengths[sequence] = params.picked_length(length);
    const int first_unit = sequence * kv_heads;
    if (params.picks_all(length)) {
      for (int unit = first_unit; unit < first_unit + kv_heads; ++unit) {
        for (int at = 0; at * kPickKeys < length; ++at) params.store_pick(unit, at, at);
      }
      continue;
    }
    const int runs = ceil_div(length, kSketchKeys);
    const int64_t run_cost = int64_t{params.shape.head_dim} * (params.rows() + 2) * kSketchKeys / 4;
    cpu::parallel_for(int64_t{runs} * kv_heads, run_cost, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        score_run(params, first_unit + static_cast<int>(item / runs), static_cast<int>(item % runs),
                  length);
      }
    });
    cpu::parallel_for(kv_heads, int64_t{length} * params.rows() * 4,
                      [&](int64_t begin, int64_t end) {
                        for (int64_t head = begin; head < end; ++head)
                          pick_best(params, first_unit + static_cast<int>(head), length);
                      });
  }
}

}  // namespace skiptile::adaptive
