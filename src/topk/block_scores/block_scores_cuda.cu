// A warp pools a segment of one row. Rows usually have odd lengths, so the warp copies the aligned
// vectors that cover its segment to shared memory and picks the columns out there.
#include "cuda/launch.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "topk/block_scores/block_scores.h"

namespace skiptile::topk {
namespace {

constexpr int kWarps = 4;
constexpr int kStageBytes = 4096 + 64;  // the slack holds the windows' overlap and the misalignment
constexpr int kSegmentBlocks = 512;

enum class Reading {
  kDirect,   // any stride and window, straight from global memory
  kStaged,   // any window that fits the stage
  kDefault,  // staged, and unrolled for windows of 5 that lie 4 apart
};

// Copies columns [begin, end) of a row, and returns where its column 0 would stand in the stage.
template <class Element>
__device__ const Element* stage_columns(const Element* row, int columns, int begin, int end,
                                        Element* stage) {
  constexpr int kPerVector = 16 / sizeof(Element);
  const int first = begin - reinterpret_cast<uintptr_t>(row + begin) % 16 / sizeof(Element);
  for (int at = first + threadIdx.x * kPerVector; at < end; at += gpu::kWarpSize * kPerVector) {
    if (at >= 0 && at + kPerVector <= columns) {
      ptx::copy_async(ptx::shared_address(stage + (at - first)), row + at);
    }
  }
  // A vector that straddles an end of the row may leave the tensor, so those go by element.
  const int last = first + (end - 1 - first) / kPerVector * kPerVector;
  const int edge = threadIdx.x < kPerVector ? first : last;
  const int at = edge + threadIdx.x % kPerVector;
  if (threadIdx.x < 2 * kPerVector && (edge < 0 || edge + kPerVector > columns) && at >= begin &&
      at < end && (threadIdx.x < kPerVector || last != first)) {
    stage[at - first] = row[at];
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncwarp();
  return stage - first;
}

template <DType kType>
__device__ float pool_five(const Stored<kType>* window, bool sum) {
  float scores[5];
#pragma unroll
  for (int offset = 0; offset < 5; ++offset) scores[offset] = load_float(window, kType, offset);
  if (sum) return scores[0] + 2 * scores[1] + 2 * scores[2] + 2 * scores[3] + scores[4];
#pragma unroll
  for (int offset = 1; offset < 5; ++offset) scores[0] = max_keeping_nan(scores[0], scores[offset]);
  return scores[0];
}

template <DType kType, Reading kReading>
__global__ void __launch_bounds__(kWarps* gpu::kWarpSize, 12)
    pool_segments(const __grid_constant__ BlockScoresParams params, const int segment_blocks,
                  const Divisor segments, const Divisor rows, const int warp_count) {
  using Element = Stored<kType>;
  __shared__ uint4 stages[kWarps][kReading == Reading::kDirect ? 1 : kStageBytes / 16];
  if (blockIdx.x == 0) {
    params.sequences.report_faults(threadIdx.y * gpu::kWarpSize + threadIdx.x,
                                   kWarps * gpu::kWarpSize);
  }
  const unsigned warp = blockIdx.x * kWarps + threadIdx.y;
  if (warp >= warp_count) return;
  const auto [flat_row, segment] = segments.divide(warp);
  const auto [head, row] = rows.divide(flat_row);
  const BlockRules& rules = params.rules;
  const int own = params.own_block(row);
  const int begin = segment * segment_blocks;
  const int end = lesser(begin + segment_blocks, params.blocks);
  const int pooled_end = lesser(end, params.pooled_end(own));

  const Element* scores = static_cast<const Element*>(params.scores) +
                          head * params.score_strides[0] + row * params.score_strides[1];
  const Element* staged = reinterpret_cast<Element*>(stages[threadIdx.y]);
  if constexpr (kReading != Reading::kDirect) {
    const int low = greater(rules.first_column(begin), 0);
    const int high = lesser(pooled_end * rules.step, params.columns);
    if (begin < pooled_end && low < high) {
      staged = stage_columns(scores, params.columns, low, high,
                             reinterpret_cast<Element*>(stages[threadIdx.y]));
    }
  }
  const auto column = [&](int at) {
    return kReading == Reading::kDirect ? load_float(scores, kType, at * params.score_strides[2])
                                        : load_float(staged, kType, at);
  };

  // Blocks in [1, whole_end) have all of their window inside the row.
  const int whole_end = kReading == Reading::kDefault ? lesser(pooled_end, params.columns / 4) : 0;
  float* out = params.out + head * params.out_strides[0] + row * params.out_strides[1] +
               (begin + threadIdx.x) * params.out_strides[2];
#pragma unroll 2
  for (int block = begin + threadIdx.x; block < end; block += gpu::kWarpSize) {
    float result;
    if (block > 0 && block < whole_end) {
      const float pooled = pool_five<kType>(staged + (4 * block - 1), rules.sum);
      result = rules.is_forced(block, own) ? kInfinity : pooled;
    } else {
      result = params.finish(block, own, block < pooled_end ? params.pool(block, column) : 0.0F);
    }
    *out = result;
    out += gpu::kWarpSize * params.out_strides[2];
  }
}

}  // namespace

void run_cuda(const Context& context, const BlockScoresParams& params) {
  const BlockRules& rules = params.rules;
  const int stage_columns = (kStageBytes - 32) / size_of(params.dtype);
  const int staged_blocks = (stage_columns - (rules.overlap - 1)) / rules.step;
  const bool staged = params.score_strides[2] == 1 && staged_blocks >= gpu::kWarpSize;
  const int segment_blocks =
      staged ? lesser(kSegmentBlocks, staged_blocks / gpu::kWarpSize * gpu::kWarpSize)
             : kSegmentBlocks;
  const int segments = ceil_div(params.blocks, segment_blocks);
  const int warps = gpu::grid_size(int64_t{params.heads} * params.rows * segments);
  with_float_type(params.dtype, [&](auto type) {
    const auto kernel = !staged ? pool_segments<type.value, Reading::kDirect>
                        : rules.overlap == 2 && rules.step == 4
                            ? pool_segments<type.value, Reading::kDefault>
                            : pool_segments<type.value, Reading::kStaged>;
    gpu::launch(context, kernel,
                {gpu::grid_size(ceil_div(int64_t{warps}, kWarps)), dim3(gpu::kWarpSize, kWarps)},
                params, segment_blocks, Divisor(segments), Divisor(params.rows), warps);
  });
}

}  // namespace skiptile::topk
