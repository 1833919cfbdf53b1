#include "attention/forward/query_block.h"
#include "attention/forward/splits.h"
#include "attention/plan/prepare.h"
#include "cpu/threads.h"

namespace skiptile::attention {
namespace {

static_assert(kCpuTileKeys == kBlockKeys && kCpuTileRows % QueryBlock::kRows == 0,
              "a tile is whole blocks");

// One block of a tile's rows, with the rules that hide and change its logits.
class RowBlock {
 public:
  void start(const EngineParams& params, const Work& work, int first_row) {
    params_ = &params;
    work_ = &work;
    first_row_ = first_row;
    rows_ = lesser(QueryBlock::kRows, params.row_count(work) - first_row);
    block_.start(params, [&](int row) {
      const Row place = params.row_of(work, first_row + row);
      return RowPlace{params.q.offset(work.batch, place.token, place.head), place.token >= 0};
    });
    const Divisor& heads = params.schedule.tile.heads;
    queries_ = {heads.quotient(first_row), heads.quotient(first_row + rows_ - 1) + 1};
    for (int row = 0; row < QueryBlock::kRows; ++row) {
      query_of_[row / cpu::kLanes][row % cpu::kLanes] = heads.quotient(first_row + row);
    }
  }

  // `window` counts from the tile's first query and from `first_key`.
  void attend(const KeyBlock& keys, int first_key, const Window& window, bool masked) {
    const Interval earliest = window.seen_by(queries_.begin);
    const Interval latest = window.seen_by(queries_.end - 1);
    if (earliest.begin >= keys.count || latest.end <= 0) return;
    const bool covered = latest.begin <= 0 && earliest.end >= keys.count;
    const LogitEdits& edits = params_->edits;
    if (covered && !masked && !edits.scales) {
      return block_.attend(keys, [](int, int) { return ~Ints{}; });
    }
    const bool skip_hidden =
        (!covered || masked) && !keys.values_are_finite(params_->shape.value_dim);
    const auto in_window = [&](int key, int part) {
      const Ints offset = key - query_of_[part];
      return (offset >= window.offsets.begin) & (offset < window.offsets.end);
    };
    if (!masked && !edits.scales) return block_.attend(keys, in_window, skip_hidden);

    Floats biases[kBlockKeys][QueryBlock::kVectors] = {};
    if (masked) read_mask(first_key, keys.count, biases);
    block_.attend(
        keys,
        [&](int key, int part) { return in_window(key, part) & (biases[key][part] != -kInfinity); },
        skip_hidden,
        [&](int key, int part, Floats products) { return scaled(products) + biases[key][part]; });
  }

  void store() const {
    const EngineParams& params = *params_;
    const int value_dim = params.shape.value_dim;
    for (int row = 0; row < rows_; ++row) {
      if (work_->partial >= 0) {
        *params.partial_weights(work_->partial, first_row_ + row) =
            block_.read(row, params.partial_sums(work_->partial, first_row_ + row));
        continue;
      }
      float channels[kMaxHeadDim];
      const Row place = params.row_of(*work_, first_row_ + row);
      const float factor = params.end(*work_, place, block_.read(row, channels), true);
      for (int channel = 0; channel < value_dim; ++channel) channels[channel] *= factor;
      cpu::write_floats(channels, value_dim, params.out.data, params.dtype,
                        params.out.offset(work_->batch, place.token, place.head),
                        params.out.channel_stride);
    }
  }

 private:
  SKIPTILE_HD Floats scaled(Floats products) const {
    const LogitEdits& edits = params_->edits;
    if (edits.softcap == 0) return products * edits.scale;
    return edits.capped(
        products,
        [](Floats x) { return cpu::exp2(x > 100.0F ? cpu::broadcast<Floats>(100.0F) : x); },
        [](Floats x) { return 1.0F / x; });
  }

  void read_mask(int first_key, int keys, Floats (*biases)[QueryBlock::kVectors]) const {
    const ElementMask& mask = params_->edits.mask;
    for (int row = 0; row < rows_; ++row) {
      const Row place = params_->row_of(*work_, first_row_ + row);
      const char* elements = mask.elements.address(work_->sequence, place.head, place.token);
      for (int key = 0; key < keys; ++key) {
        biases[key][row / cpu::kLanes][row % cpu::kLanes] = mask.bias(elements, first_key + key);
      }
    }
  }

  QueryBlock block_;
  Ints query_of_[QueryBlock::kVectors];  // each row's, counted from the tile's first
  const EngineParams* params_;
  const Work* work_;
  Interval queries_;
  int first_row_;
  int rows_;
};

// The blocks of rows share the widening of each block of keys.
void attend_work(const EngineParams& params, const Work& work) {
  RowBlock rows[kCpuTileRows / QueryBlock::kRows];
  const int blocks = ceil_div(params.row_count(work), QueryBlock::kRows);
  for (int block = 0; block < blocks; ++block) {
    rows[block].start(params, work, block * QueryBlock::kRows);
  }
  KeyBlock keys;
  KeyTiles tiles(work, kBlockKeys);
  for (KeyTile tile{}; tiles.next(tile);) {
    const auto [real, offsets] = tile.window;
    const int first_key = tile.begin + real.begin;
    keys.load(params, params.keys(work), params.values(work), work.kv_head, real.size(),
              [&](int row) { return params.slot_of(work, first_key + row); });
    const Window window{{0, keys.count}, {offsets.begin - real.begin, offsets.end - real.begin}};
    for (int block = 0; block < blocks; ++block) {
      rows[block].attend(keys, first_key, window, params.edits.masks(tile.mixed));
    }
  }
  for (int block = 0; block < blocks; ++block) rows[block].store();
}

void merge_work(const EngineParams& params, const Work& work) {
  for (int row = 0; row < params.row_count(work); ++row) {
    for (int channel = 0; channel < params.shape.value_dim; channel += kMergedChannels) {
      merge_splits<1>(params, work, row, channel);
    }
  }
}

// Runs `body` on jobs first, first + step, and so on.
void for_jobs(const EngineParams& params, int first, int step, int64_t cost,
              void (*body)(const EngineParams&, const Work&)) {
  const int count = (params.schedule.jobs() - first) / step;
  cpu::parallel_for_uneven(count, cost, [&](int64_t begin, int64_t end) {
    for (auto index = static_cast<int>(begin); index < end; ++index) {
      Work work{};
      params.plan(first + index * step, work);
      if (work.queries.size() > 0) body(params, work);
    }
  });
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const EngineCall& given) {
  EngineCall call = given;
  const Schedule& schedule = call.schedule = cpu_schedule(call.shape, call.mask, call.limits());
  prepare_on_host(call);
  const int64_t keys = greater(call.shape.keys, call.mask.sequences.longest_keys) / schedule.splits;
  for_jobs(call, 0, 1, kCpuTileRows * (keys + call.shape.head_dim) * 16, attend_work);
  const int64_t work_bytes =
      int64_t{schedule.splits} * schedule.partial_rows * call.shape.value_dim * 4;
  for_jobs(call, schedule.whole, schedule.splits, work_bytes, merge_work);
}

}  // namespace skiptile::attention
