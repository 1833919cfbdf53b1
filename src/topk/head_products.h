// The CPU's products of one token's heads with a piece of keys. Neighbouring tokens choose
// different blocks, so here the channels, not the queries, run across a vector's lanes.
#pragma once

#include "cpu/convert.h"
#include "cpu/exp2.h"
#include "cpu/reduce.h"
#include "topk/problem.h"

namespace skiptile::topk {
inline namespace SKIPTILE_ISA {

using cpu::Floats;
using cpu::fold;
using cpu::kLanes;
using cpu::largest_of;
using cpu::sum_of;

inline constexpr int kHeadsAtOnce = 4;

// A head's channels, padded with zeros.
struct alignas(64) Channels {
  float values[engine::kMaxHeadDim];

  SKIPTILE_HD static int width(const Problem& problem) {
    return round_up(problem.shape.head_dim, 2 * kLanes);
  }

  SKIPTILE_HD void clear(const Problem& problem) {
    memset(values, 0, width(problem) * sizeof(float));
  }

  SKIPTILE_HD void read(const Problem& problem, const Heads& tensor, int64_t offset) {
    const int head_dim = problem.shape.head_dim;
    cpu::read_floats(tensor.data, problem.dtype, offset, tensor.channel_stride, head_dim, values);
    for (int at = head_dim; at < width(problem); ++at) values[at] = 0;
  }
};

// `count` heads from `first_head` on, with the scale's sign, then zeros to fill the last product.
inline void read_queries(const Problem& problem, const QueryTile& tile, int first_head, int count,
                         Channels* queries) {
  const float sign = problem.negate_q ? -1.0F : 1.0F;
  for (int head = 0; head < round_up(count, kHeadsAtOnce); ++head) {
    if (head >= count) {
      queries[head].clear(problem);
      continue;
    }
    queries[head].read(problem, problem.q,
                       problem.query_offset(problem.q, tile, 0, first_head + head));
    for (int at = 0; at < problem.shape.head_dim; ++at) queries[head].values[at] *= sign;
  }
}

// Up to kPieceKeys rows as fp32: where they lie if they can be, or else widened.
class Piece {
 public:
  template <class PlaceOf>
  void load(const Problem& problem, const Heads& tensor, int count, const PlaceOf& place_of) {
    width_ = Channels::width(problem);
    count_ = count;
    log2_scale_ = problem.log2_scale;
    const bool in_place = problem.dtype == DType::kFloat32 && tensor.channel_stride == 1 &&
                          width_ == problem.shape.head_dim;
    for (int row = 0; row < count; ++row) {
      const int64_t offset = place_of(row).offset;
      if (!in_place) widened_[row].read(problem, tensor, offset);
      rows_[row] =
          in_place ? static_cast<const float*>(tensor.data) + offset : widened_[row].values;
    }
    for (int row = count; row < kPieceKeys; ++row) rows_[row] = rows_[0];
  }

  // Writes kPieceKeys logits for each of kHeadsAtOnce heads, `pitch` apart; -inf past the rows.
  // They are scaled for exp2 last, so that equal products stay a tie.
  void multiply_keys(const Channels* queries, float* logits, int64_t pitch) const {
    for (int first = 0; first < kPieceKeys; first += kLanes) {
      Floats sums[kHeadsAtOnce][kLanes];
      for (int key = 0; key < kLanes; key += 2) {
        Floats pairs[kHeadsAtOnce][2] = {};
        for (int channel = 0; channel < width_; channel += kLanes) {
          const auto even = cpu::load<Floats>(rows_[first + key] + channel);
          const auto odd = cpu::load<Floats>(rows_[first + key + 1] + channel);
          for (int head = 0; head < kHeadsAtOnce; ++head) {
            const auto query = cpu::load<Floats>(queries[head].values + channel);
            pairs[head][0] += query * even;
            pairs[head][1] += query * odd;
          }
        }
        for (int head = 0; head < kHeadsAtOnce; ++head) {
          sums[head][key / 2] = fold(pairs[head][0], pairs[head][1]);
        }
      }
      for (int head = 0; head < kHeadsAtOnce; ++head) {
        for (int left = kLanes / 4; left > 0; left /= 2) {
          for (int64_t at = 0; at < left; ++at) {
            sums[head][at] = fold(sums[head][2 * at], sums[head][2 * at + 1]);
          }
        }
        cpu::store(logits + head * pitch + first, sums[head][0] * log2_scale_);
      }
    }
    for (int head = 0; head < kHeadsAtOnce; ++head) {
      for (int key = count_; key < kPieceKeys; ++key) logits[head * pitch + key] = -kInfinity;
    }
  }

  // sums[head] = sums[head] * shrink[head] + the rows, weighted.
  void multiply_values(const float (*weights)[kPieceKeys], const float* shrink,
                       Channels* sums) const {
    for (int channel = 0; channel < width_; channel += 2 * kLanes) {
      Floats products[kHeadsAtOnce][2] = {};
      for (int key = 0; key < count_; ++key) {
        const auto low = cpu::load<Floats>(rows_[key] + channel);
        const auto high = cpu::load<Floats>(rows_[key] + channel + kLanes);
        for (int head = 0; head < kHeadsAtOnce; ++head) {
          products[head][0] += weights[head][key] * low;
          products[head][1] += weights[head][key] * high;
        }
      }
      for (int head = 0; head < kHeadsAtOnce; ++head) {
        for (int64_t part = 0; part < 2; ++part) {
          float* sum = sums[head].values + channel + part * kLanes;
          cpu::store(sum, cpu::load<Floats>(sum) * shrink[head] + products[head][part]);
        }
      }
    }
  }

 private:
  int width_;
  int count_;
  float log2_scale_;
  const float* rows_[kPieceKeys];
  Channels widened_[kPieceKeys];
};

// Turns a multiple of kLanes logits into weights, and returns lanes that add up to their sum.
SKIPTILE_HD Floats exponentiate(float* logits, int count, float origin) {
  Floats total{};
  for (int at = 0; at < count; at += kLanes) {
    const Floats weights = cpu::exp2(cpu::load<Floats>(logits + at) - origin);
    cpu::store(logits + at, weights);
    total += weights;
  }
  return total;
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::topk
