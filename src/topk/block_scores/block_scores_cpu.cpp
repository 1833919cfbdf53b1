#include "cpu/convert.h"
#include "cpu/threads.h"
#include "topk/block_scores/block_scores.h"

namespace skiptile::topk {
namespace {

using cpu::Floats;
using cpu::kLanes;

constexpr int kChunkColumns = 2048;

// Pools the window that starts at every one of the first `starts` columns, in place. That is
// `step` times the work needed, but it takes no shuffles.
void slide_window(const BlockRules& rules, float* columns, int starts) {
  for (int start = 0; start < starts; start += kLanes) {
    auto pooled = cpu::load<Floats>(columns + start);
    for (int offset = 1; offset < rules.window(); ++offset) {
      const auto score = cpu::load<Floats>(columns + start + offset);
      if (rules.sum) {
        pooled += rules.weight(offset) * score;
      } else {
        // NOLINTNEXTLINE(misc-redundant-expression): true for NaN alone
        pooled = (score > pooled) | (score != score) ? score : pooled;
      }
    }
    cpu::store(columns + start, pooled);
  }
}

// Writes the pooled scores of blocks [0, end) of a row.
void pool_row(const BlockScoresParams& params, int64_t row_offset, int end, float* out) {
  const BlockRules& rules = params.rules;
  const int64_t stride = params.score_strides[2];
  if (rules.window() > kChunkColumns) {
    for (int block = 0; block < end; ++block) {
      out[block * params.out_strides[2]] = params.pool(block, [&](int column) {
        return load_float(params.scores, params.dtype, row_offset + column * stride);
      });
    }
    return;
  }

  float columns[kChunkColumns + kLanes];
  const int chunk_blocks = (kChunkColumns - rules.window()) / rules.step + 1;
  for (int begin = 0; begin < end; begin += chunk_blocks) {
    const int count = lesser(chunk_blocks, end - begin);
    const int first = rules.first_column(begin);
    const int starts = (count - 1) * rules.step + 1;
    const int width = starts + rules.window() - 1;
    const int low = clamped(-first, 0, width);
    const int high = clamped(params.columns - first, low, width);
    for (int at = 0; at < low; ++at) columns[at] = params.absent();
    cpu::read_floats(params.scores, params.dtype, row_offset + (first + low) * stride, stride,
                     high - low, columns + low);
    for (int at = high; at < width + kLanes; ++at) columns[at] = params.absent();
    slide_window(rules, columns, starts);
    for (int64_t block = 0; block < count; ++block) {
      out[(begin + block) * params.out_strides[2]] = columns[block * rules.step];
    }
  }
}

// Overwrites the blocks that do not keep their pooled score. Between two neighbouring edges,
// finish() treats all blocks alike, so each run is one fill.
void finish_row(const BlockScoresParams& params, int own, float* out) {
  const BlockRules& rules = params.rules;
  const int first_without_columns =
      params.columns == 0 ? 0 : ceil_div(params.columns + rules.overlap - 1, rules.step);
  const int edges[] = {rules.init_blocks, own - rules.local_blocks + 1, own + 1,
                       first_without_columns};
  const int64_t stride = params.out_strides[2];
  for (int begin = 0, end = 0; begin < params.blocks; begin = end) {
    end = params.blocks;
    for (const int edge : edges) end = edge > begin ? lesser(end, edge) : end;
    constexpr float kPooled = 1.0F;  // no rule gives this
    const float result = params.finish(begin, own, kPooled);
    if (result == kPooled) continue;
    for (int block = begin; block < end; ++block) out[block * stride] = result;
  }
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const BlockScoresParams& shared) {
  const int64_t cost = int64_t{4} * shared.blocks + int64_t{2} * shared.columns;
  cpu::parallel_for_uneven(
      int64_t{shared.heads} * shared.rows, cost, [&](int64_t begin, int64_t end) {
        const BlockScoresParams params = shared;  // a copy, which stores to `out` cannot alias
        for (int64_t index = begin; index < end; ++index) {
          const int64_t head = index / params.rows;
          const int row = static_cast<int>(index % params.rows);
          const int own = params.own_block(row);
          float* out = params.out + head * params.out_strides[0] + row * params.out_strides[1];
          pool_row(params, head * params.score_strides[0] + row * params.score_strides[1],
                   params.pooled_end(own), out);
          finish_row(params, own, out);
        }
      });
}

}  // namespace skiptile::topk
