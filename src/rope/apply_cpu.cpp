#include "cpu/convert.h"
#include "cpu/threads.h"
#include "rope/apply.h"

namespace skiptile::rope {
namespace {

using cpu::Floats;
using cpu::kLanes;

// One token's cosines and sines, each from the table row of its frequency's axis.
class Angles {
 public:
  explicit Angles(const ApplyParams& params) : params_(params) {
    for (int frequency = 0; frequency < params.frequencies; ++frequency) {
      axes_[frequency] = static_cast<int>(params.axis_of(frequency));
      used_[axes_[frequency]] = true;
    }
  }

  void load(int batch, int token) {
    bool first = true;
    for (int axis = 0; axis < kMaxAxes; ++axis) {
      if (!used_[axis]) continue;
      const int64_t row = params_.row_of(axis, batch, token);
      merge(params_.cos, row, axis, first, cos);
      merge(params_.sin, row, axis, first, sin);
      first = false;
    }
  }

  // Positions jump about, so the hardware cannot guess the next token's rows.
  void prefetch(int batch, int token) const {
    const int size = size_of(params_.table_dtype);
    for (int axis = 0; axis < kMaxAxes; ++axis) {
      if (!used_[axis]) continue;
      const int64_t row = params_.row_of(axis, batch, token);
      for (int frequency = 0; frequency < params_.frequencies; frequency += 64 / size) {
        __builtin_prefetch(address(params_.cos, row, frequency, size));
        __builtin_prefetch(address(params_.sin, row, frequency, size));
      }
    }
  }

  alignas(64) float cos[kMaxFrequencies];
  alignas(64) float sin[kMaxFrequencies];

 private:
  static const char* address(const Table& table, int64_t row, int frequency, int size) {
    return static_cast<const char*>(table.data) +
           (row * table.row_stride + frequency * table.column_stride) * size;
  }

  void merge(const Table& table, int64_t row, int axis, bool first, float* merged) {
    const int count = params_.frequencies;
    cpu::read_floats(table.data, params_.table_dtype, row * table.row_stride, table.column_stride,
                     count, first ? merged : row_);
    if (first) return;
    for (int j = 0; j < count; ++j) {
      const float candidate = row_[j];
      const float kept = merged[j];
      merged[j] = axes_[j] == axis ? candidate : kept;
    }
  }

  const ApplyParams& params_;
  int axes_[kMaxFrequencies];
  float row_[kMaxFrequencies];
  bool used_[kMaxAxes] = {};
};

template <DType kType, bool kAdjacent>
void rotate_head(Stored<kType>* head, int64_t stride, int frequencies, const Angles& angles) {
  int j = 0;
  for (; stride == 1 && j + kLanes <= frequencies; j += kLanes) {
    const auto cos = cpu::load<Floats>(angles.cos + j);
    const auto sin = cpu::load<Floats>(angles.sin + j);
    if constexpr (kAdjacent) {
      Stored<kType>* pairs = head + 2 * int64_t{j};
      const auto [x, y] = cpu::load_pairs<kType>(pairs);
      cpu::store_pairs<kType>(pairs, x * cos - y * sin, y * cos + x * sin);
    } else {
      const Floats x = cpu::load_floats<kType>(head + j);
      const Floats y = cpu::load_floats<kType>(head + frequencies + j);
      cpu::store_floats<kType>(head + j, x * cos - y * sin);
      cpu::store_floats<kType>(head + frequencies + j, y * cos + x * sin);
    }
  }
  for (; j < frequencies; ++j) {
    const int64_t at_x = stride * (kAdjacent ? 2 * j : j);
    const int64_t at_y = at_x + stride * (kAdjacent ? 1 : frequencies);
    const float x = load_float(head, kType, at_x);
    const float y = load_float(head, kType, at_y);
    store_float(head, kType, at_x, x * angles.cos[j] - y * angles.sin[j]);
    store_float(head, kType, at_y, y * angles.cos[j] + x * angles.sin[j]);
  }
}

template <DType kType, bool kAdjacent>
void rotate_tokens(const ApplyParams& params, int begin, int end) {
  constexpr int kPerLine = 64 / sizeof(Stored<kType>);
  const int frequencies = params.frequencies;
  Angles angles(params);
  for (int index = begin; index < end; ++index) {
    const auto [batch, token] = params.tokens.divide(index);
    const auto [next_batch, next_token] = params.tokens.divide(lesser(index + 1, end - 1));
    angles.load(batch, token);
    angles.prefetch(next_batch, next_token);
    for (const Heads* heads : {&params.q, &params.k}) {
      auto* data = static_cast<Stored<kType>*>(heads->data);
      const int64_t stride = heads->channel_stride;
      for (int head = 0; head < heads->count; ++head) {
        const Stored<kType>* next = data + heads->offset(next_batch, next_token, head);
        for (int channel = 0; channel < 2 * frequencies; channel += kPerLine) {
          __builtin_prefetch(next + channel * stride, 1);
        }
        rotate_head<kType, kAdjacent>(data + heads->offset(batch, token, head), stride, frequencies,
                                      angles);
      }
    }
  }
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const ApplyParams& params) {
  const int64_t cost = int64_t{8} * params.frequencies * (params.q.count + params.k.count);
  cpu::parallel_for(params.all_tokens, cost, [&](int64_t begin, int64_t end) {
    with_float_type(params.dtype, [&](auto type) {
      with_bool(params.adjacent, [&](auto adjacent) {
        rotate_tokens<type, adjacent>(params, static_cast<int>(begin), static_cast<int>(end));
      });
    });
  });
}

}  // namespace skiptile::rope
