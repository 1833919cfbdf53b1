#include "attention/forward/cpu_blocks.h"
#include "attention/forward/few_rows.h"
#include "attention/forward/splits.h"
#include "attention/plan/prepare.h"
#include "attention/quantize/quantize_cpu.h"
#include "cpu/threads.h"

namespace skiptile::attention {
namespace {

// One block of a tile's rows, with the rules that hide and change its logits.
template <class Block>
class RowBlock {
 public:
  using Keys = typename Block::Keys;
  static_assert(kCpuTileKeys <= Keys::kCapacity && kCpuTileRows % Block::kRows == 0,
                "a tile is whole blocks");

  void start(const EngineParams& params, const Work& work, int first_row) {
    params_ = &params;
    work_ = &work;
    first_row_ = first_row;
    rows_ = lesser(Block::kRows, params.row_count(work) - first_row);
    start_block(block_, params, work.sequence, work.kv_head, [&](int row) {
      const Row place = params.row_of(work, first_row + row);
      return RowPlace{params.q.offset(work.batch, place.token, place.head), place.token >= 0};
    });
    const Divisor& heads = params.schedule.tile.heads;
    queries_ = {heads.quotient(first_row), heads.quotient(first_row + rows_ - 1) + 1};
    for (int row = 0; row < Block::kRows; ++row) {
      query_of_.lanes[row] = heads.quotient(first_row + row);
    }
  }

  void attend(const Keys& keys, const KeySpan& span) {
    const Interval earliest = span.seen_by(queries_.begin);
    const Interval latest = span.seen_by(queries_.end - 1);
    if (earliest.begin >= keys.count || latest.end <= 0) return;
    const bool covered = latest.begin <= 0 && earliest.end >= keys.count;
    const LogitEdits& edits = params_->edits;
    if (covered && !span.masked && !edits.scales) return block_.attend(keys, AllSeen{});
    const bool skip_hidden =
        (!covered || span.masked) && !keys.values_are_finite(params_->shape.value_dim);
    const auto in_window = [&, offsets = span.offsets](int key, int part) {
      const Ints offset = key - query_of_[part];
      return (offset >= offsets.begin) & (offset < offsets.end);
    };
    if (!span.masked && !edits.scales) return block_.attend(keys, in_window, skip_hidden);

    Biases biases[Keys::kCapacity];
    memset(biases, 0, keys.count * sizeof(Biases));
    if (span.masked) read_mask(span, biases);
    block_.attend(
        keys,
        [&](int key, int part) { return in_window(key, part) & (biases[key][part] != -kInfinity); },
        skip_hidden,
        [&](int key, int part, Floats products) {
          return scaled(edits, products) + biases[key][part];
        });
  }

  void store() const {
    for (int row = 0; row < rows_; ++row) {
      float sums[kMaxHeadDim];
      const LogSum weights = block_.read(row, sums);
      store_row(*params_, *work_, first_row_ + row, sums, weights);
    }
  }

 private:
  using Biases = cpu::Column<float, Block::kVectors>;

  void read_mask(const KeySpan& span, Biases* biases) const {
    const ElementMask& mask = params_->edits.mask;
    for (int row = 0; row < rows_; ++row) {
      const Row place = params_->row_of(*work_, first_row_ + row);
      const char* elements = mask.elements.address(work_->sequence, place.head, place.token);
      for (int key = 0; key < span.count; ++key) {
        biases[key].lanes[row] = mask.bias(elements, span.first + key);
      }
    }
  }

  Block block_;
  cpu::Column<int32_t, Block::kVectors> query_of_;  // each row's, counted from the tile's first
  const EngineParams* params_;
  const Work* work_;
  Interval queries_;
  int first_row_;
  int rows_;
};

// The blocks of rows share the loading of each span of keys. Like the next function it is kept out
// of line, so that a thread's stack holds the buffers of one kernel only.
template <class Block>
[[gnu::noinline]] void attend_blocks(const EngineParams& params, const Work& work) {
  RowBlock<Block> rows[kCpuTileRows / Block::kRows];
  const int blocks = ceil_div(params.row_count(work), Block::kRows);
  for (int block = 0; block < blocks; ++block) {
    rows[block].start(params, work, block * Block::kRows);
  }
  typename Block::Keys keys;
  KeySpans spans(params, work, Block::Keys::kCapacity);
  const auto slots_of = [&](const KeySpan& span) {
    return [&, first = span.first](int row) { return params.slot_of(work, first + row); };
  };
  const Heads& k = params.keys(work);
  const Heads& v = params.values(work);
  for (KeySpan span = spans.next(), next; span.count > 0; span = next) {
    next = spans.next();
    keys.load(params, k, v, work.kv_head, span.count, slots_of(span));
    if constexpr (Block::Keys::kPrefetches) {
      keys.expect(params, k, v, work.kv_head, next.count, slots_of(next));
    }
    for (int block = 0; block < blocks; ++block) rows[block].attend(keys, span);
  }
  for (int block = 0; block < blocks; ++block) rows[block].store();
}

[[gnu::noinline]] void attend_few_rows(const EngineParams& params, const Work& work) {
  with_float_type(has_whole_vectors(params, work) ? params.dtype : DType::kFloat32,
                  [&](auto type) { FewRows<type>(params, work).run(); });
}

void merge_work(const EngineParams& params, const Work& work) {
  for (int row = 0; row < params.row_count(work); ++row) {
    for (int channel = 0; channel < params.shape.value_dim; channel += kMergedChannels) {
      merge_splits<1>(params, work, row, channel);
    }
  }
}

// Runs `body` on jobs first, first + step, and so on.
template <class Body>
void for_jobs(const EngineParams& params, int first, int step, int64_t cost, const Body& body) {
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
  if (call.quantised.present()) {
    measure_channels(call);
    round_keys(call);
  }
  const int64_t keys = greater(call.shape.keys, call.mask.sequences.longest_keys) / schedule.splits;
  const Isa isa = active_isa();
  for_jobs(call, 0, 1, kCpuTileRows * (keys + call.shape.head_dim) * 16,
           [&](const EngineParams& params, const Work& work) {
             if (params.quantised.present()) return attend_blocks<QuantisedBlock>(params, work);
             if (params.row_count(work) <= kMostFewRows) return attend_few_rows(params, work);
             with_block_type(params.key_dtype, isa, [&]<class Block>(std::type_identity<Block>) {
               attend_blocks<Block>(params, work);
             });
           });
  const int64_t work_bytes =
      int64_t{schedule.splits} * schedule.partial_rows * call.shape.value_dim * 4;
  for_jobs(call, schedule.whole, schedule.splits, work_bytes, merge_work);
}

}  // namespace skiptile::attention
