// The CPU's attention for a tile with too few rows to fill a vector, as in decoding. Channels run
// across the lanes in the products, and keys in the softmax.
#pragma once

#include "attention/forward/cpu_work.h"
#include "attention/forward/query_block.h"
#include "cpu/reduce.h"

namespace skiptile::attention {
inline namespace SKIPTILE_ISA {

inline constexpr int kMostFewRows = 16;

// Whether k and v can be read where they lie, in whole vectors.
inline bool has_whole_vectors(const EngineParams& params, const Work& work) {
  return params.key_dtype == params.dtype && params.keys(work).channel_stride == 1 &&
         params.values(work).channel_stride == 1 && params.shape.head_dim % cpu::kLanes == 0 &&
         params.shape.value_dim % cpu::kLanes == 0;
}

// Reads k and v as kType. Without whole vectors that must be fp32, to which it widens them.
template <DType kType>
class FewRows {
 public:
  FewRows(const EngineParams& params, const Work& work)
      : params_(params), work_(work), rows_(params.row_count(work)) {
    const int head_dim = params.shape.head_dim;
    for (int row = 0; row < rows_; ++row) {
      const Row place = params.row_of(work, row);
      float* query = queries_[row].lanes;
      cpu::read_floats(params.q.data, params.dtype,
                       params.q.offset(work.batch, place.token, place.head),
                       params.q.channel_stride, head_dim, query);
      pad(query, head_dim);
      for (int at = 0; params.negate_q && at < head_dim; ++at) query[at] = -query[at];
      sums_[row] = {};
      totals_[row] = Floats{};
      largest_[row] = -kInfinity;
    }
  }

  void run() {
    KeySpans spans(params_, work_, kKeys);
    for (KeySpan span = spans.next(); span.count > 0; span = spans.next()) {
      find_rows(params_.keys(work_), params_.shape.head_dim, params_.k_scale, span);
      int row = 0;
      for (; row + kRowsAtOnce <= rows_; row += kRowsAtOnce) {
        multiply_keys<kRowsAtOnce>(row, span.count);
      }
      for (; row < rows_; ++row) multiply_keys<1>(row, span.count);
      for (row = 0; row < rows_; ++row) soften(row, span);
      find_rows(params_.values(work_), params_.shape.value_dim, params_.v_scale, span);
      for (row = 0; row < rows_;) {
        const bool together = see_alike(row);
        together ? add_values<kRowsAtOnce>(row) : add_values<1>(row);
        row += together ? kRowsAtOnce : 1;
      }
    }
    for (int row = 0; row < rows_; ++row) {
      store_row(params_, work_, row, sums_[row].lanes,
                {greater(largest_[row], -FLT_MAX), cpu::sum_of(totals_[row])});
    }
  }

 private:
  using Floats = cpu::Floats;
  using Element = Stored<kType>;
  using KeySet = uint64_t;  // a bit for each key of a span
  static constexpr int kLanes = cpu::kLanes;
  static constexpr int kKeys = kCpuTileKeys;
  static constexpr int kRowsAtOnce = 4;
  static constexpr int kMostSums = cpu::kIsa == Isa::kAvx512 ? 16 : 8;  // in registers
  using Channels = cpu::Column<float, kMaxHeadDim / kLanes>;
  static_assert(kKeys == 8 * sizeof(KeySet), "a set holds a span");

  static void pad(float* row, int channels) {
    for (int at = channels; at % kLanes != 0; ++at) row[at] = 0;
  }

  void find_rows(const Heads& tensor, int channels, const HeadScales& scales, const KeySpan& span) {
    const bool in_place = has_whole_vectors(params_, work_);
    for (int key = 0; key < span.count; ++key) {
      const auto [outer, token] = params_.slot_of(work_, span.first + key);
      const int64_t offset = tensor.offset(outer, token, work_.kv_head);
      if (in_place) {
        operand_[key] = static_cast<const Element*>(tensor.data) + offset;
        for (int at = 0; at < channels; at += 64 / sizeof(Element)) {
          __builtin_prefetch(operand_[key] + at, 0, 2);
        }
      } else if constexpr (kType == DType::kFloat32) {
        read_key_row(params_, tensor, offset, channels, scales(work_.kv_head), widened_[key].lanes);
        pad(widened_[key].lanes, channels);
        operand_[key] = widened_[key].lanes;
      }
    }
    for (int key = span.count; key % kLanes != 0; ++key) operand_[key] = operand_[0];
  }

  template <int kRows>
  void multiply_keys(int first_row, int count) {
    constexpr int kAtOnce = lesser(kMostSums / kRows, 4);
    const int64_t vectors = ceil_div(params_.shape.head_dim, kLanes);
    for (int first = 0; first < count; first += kLanes) {
      Floats folded[kRows][kLanes / 2];
      for (int key = 0; key < kLanes; key += kAtOnce) {
        Floats sums[kRows][kAtOnce] = {};
        for (int64_t part = 0; part < vectors; ++part) {
#pragma GCC unroll 4
          for (int at = 0; at < kAtOnce; ++at) {
            const Floats k = cpu::load_floats<kType>(operand_[first + key + at] + part * kLanes);
#pragma GCC unroll 4
            for (int row = 0; row < kRows; ++row)
              sums[row][at] += queries_[first_row + row][part] * k;
          }
        }
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
          for (int at = 0; at < kAtOnce; at += 2) {
            folded[row][(key + at) / 2] = cpu::fold(sums[row][at], sums[row][at + 1]);
          }
        }
      }
      for (int row = 0; row < kRows; ++row) {
        for (int left = kLanes / 4; left > 0; left /= 2) {
          for (int64_t at = 0; at < left; ++at) {
            folded[row][at] = cpu::fold(folded[row][2 * at], folded[row][2 * at + 1]);
          }
        }
        weights_[first_row + row].set(first / kLanes, folded[row][0]);
      }
    }
  }

  // Turns a row's products into logits, -inf where hidden, and returns the keys that it sees.
  KeySet edit(int row, const KeySpan& span) {
    const LogitEdits& edits = params_.edits;
    auto& logits = weights_[row];
    for (int part = 0; edits.scales && part * kLanes < span.count; ++part) {
      logits.set(part, scaled(edits, logits[part]));
    }
    const Interval window = span.seen_by(params_.schedule.tile.heads.quotient(row));
    KeySet seen = window.size() <= 0 ? 0 : ~KeySet{0} >> (kKeys - window.size()) << window.begin;
    if (span.masked) {
      const Row place = params_.row_of(work_, row);
      const char* elements = edits.mask.elements.address(work_.sequence, place.head, place.token);
      for (int key = window.begin; key < window.end; ++key) {
        const float bias = edits.mask.bias(elements, span.first + key);
        logits.lanes[key] += bias;
        seen &= ~(KeySet{bias == -kInfinity} << key);
      }
    }
    for (KeySet hidden = ~seen; hidden != 0; hidden &= hidden - 1) {
      logits.lanes[__builtin_ctzll(hidden)] = -kInfinity;
    }
    return seen;
  }

  void soften(int row, const KeySpan& span) {
    seen_[row] = edit(row, span);
    auto& logits = weights_[row];
    const float before = largest_[row];
    const float largest = largest_[row] = greater(before, cpu::largest_of(logits.lanes, kKeys));
    const float origin = largest == -kInfinity ? 0 : largest;
    const auto weight_of = [&](Floats logit) {
      return cpu::exp2((logit - origin) * params_.log2_scale);
    };
    const Floats shrink = weight_of(cpu::broadcast<Floats>(before));
    Floats total{};
    for (int part = 0; part < kKeys / kLanes; ++part) {
      logits.set(part, weight_of(logits[part]));
      total += logits[part];
    }
    totals_[row] = totals_[row] * shrink + total;
    shrink_[row] = shrink[0];
  }

  // Whether kRowsAtOnce rows from `first` on see the same keys.
  bool see_alike(int first) const {
    for (int row = first + 1; row < first + kRowsAtOnce; ++row) {
      if (row >= rows_ || seen_[row] != seen_[first]) return false;
    }
    return true;
  }

  template <int kRows>
  void add_values(int first_row) {
    constexpr int kAtOnce = lesser(kMostSums / kRows, 4);
    const int vectors = ceil_div(params_.shape.value_dim, kLanes);
    int part = 0;
    for (; part + kAtOnce <= vectors; part += kAtOnce) add_vectors<kRows, kAtOnce>(first_row, part);
    for (; part < vectors; ++part) add_vectors<kRows, 1>(first_row, part);
  }

  // It leaves hidden keys out, whose values may not be finite.
  template <int kRows, int kVectors>
  SKIPTILE_HD void add_vectors(int first_row, int64_t first_part) {
    Floats products[kRows][kVectors] = {};
    for (KeySet left = seen_[first_row]; left != 0; left &= left - 1) {
      const int key = __builtin_ctzll(left);
#pragma GCC unroll 4
      for (int at = 0; at < kVectors; ++at) {
        const Floats v = cpu::load_floats<kType>(operand_[key] + (first_part + at) * kLanes);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          products[row][at] += weights_[first_row + row].lanes[key] * v;
        }
      }
    }
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      Channels& sums = sums_[first_row + row];
#pragma GCC unroll 4
      for (int at = 0; at < kVectors; ++at) {
        sums.set(first_part + at,
                 sums[first_part + at] * shrink_[first_row + row] + products[row][at]);
      }
    }
  }

  Channels queries_[kMostFewRows];
  Channels sums_[kMostFewRows];
  Channels widened_[kType == DType::kFloat32 ? kKeys : 1];
  cpu::Column<float, kKeys / kLanes> weights_[kMostFewRows];
  Floats totals_[kMostFewRows];  // each lane has a share
  float largest_[kMostFewRows];
  float shrink_[kMostFewRows];
  KeySet seen_[kMostFewRows];
  const Element* operand_[kKeys];  // the span's rows of k, and later of v
  const EngineParams& params_;
  const Work& work_;
  int rows_;
};

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::attention
