// Tokens that share a tensor core's product give each other's keys a weight of zero, and zero times
// a NaN or an infinity of v is NaN. Preventing that would slow every call. So a row that came out
// NaN is computed again by one thread, which reads only the keys that the row attends to.
#include "attention/softmax/softmax.cuh"
#include "topk/attend/attend.h"

namespace skiptile::topk {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerMultiprocessor = 4;

template <DType kType>
class Row {
 public:
  __device__ Row(const AttendParams& params, const QueryTile& tile, int head)
      : params_(params), tile_(tile), head_(head), kv_head_(head / params.group) {}

  __device__ void repair() {
    const int64_t out = params_.query_offset(params_.out, tile_, 0, head_);
    int spoiled = 0;
#pragma unroll 1
    for (int channel = 0; channel < params_.shape.head_dim; ++channel) {
      spoiled += isnan(read(params_.out, out, channel));
      sums_[channel] = 0;
    }
    if (spoiled == 0) return;
    const int size = params_.rules.block.value();
    for (int block = block_after(-1); block * size <= position(); block = block_after(block)) {
      for (int key = block * size; key < lesser((block + 1) * size, position() + 1); ++key) {
        if (attend(key) >= spoiled) return;  // each NaN is the row's own
      }
    }
#pragma unroll 1
    for (int channel = 0; channel < params_.shape.head_dim; ++channel) {
      store_float(params_.out.data, kType, out + channel * params_.out.channel_stride,
                  total_ == 0 ? 0.0F : __fdividef(sums_[channel], total_));
    }
  }

 private:
  __device__ int position() const { return tile_.first_position; }

  __device__ static float read(const Heads& tensor, int64_t row, int channel) {
    return load_float(tensor.data, kType, row + channel * tensor.channel_stride);
  }

  // The row's next block, or one after its own. A list may be in any order, and may repeat.
  __device__ int block_after(int block) const {
    if (!params_.is_sparse(position())) return block + 1;
    int64_t next = params_.rules.block.quotient(position()) + 1;
    for (int at = 0; at < params_.lists.count; ++at) {
      const int64_t listed = params_.lists.entries.index(kv_head_, tile_.first_row, at);
      if (listed > block) next = lesser(next, listed);
    }
    return static_cast<int>(next);
  }

  // Returns how many of the sums are NaN by now.
  __device__ int attend(int key) {
    const RowPlace k = params_.key_place(params_.k, tile_, key, kv_head_);
    const RowPlace v = params_.key_place(params_.v, tile_, key, kv_head_);
    if (!k.exists) return 0;
    const int64_t q = params_.query_offset(params_.q, tile_, 0, head_);
    float logit = 0;
#pragma unroll 4
    for (int channel = 0; channel < params_.shape.head_dim; ++channel) {
      logit += read(params_.q, q, channel) * read(params_.k, k.offset, channel);
    }
    if (params_.negate_q) logit = -logit;
    const float largest = fmaxf(largest_, logit);
    const float shrink = engine::fast_exp2((largest_ - largest) * params_.log2_scale);
    const float weight = engine::fast_exp2((logit - largest) * params_.log2_scale);
    largest_ = largest;
    total_ = total_ * shrink + weight;
    int nans = 0;
#pragma unroll 4
    for (int channel = 0; channel < params_.shape.head_dim; ++channel) {
      sums_[channel] = sums_[channel] * shrink + weight * read(params_.v, v.offset, channel);
      nans += isnan(sums_[channel]);
    }
    return nans;
  }

  const AttendParams& params_;
  const QueryTile tile_;
  const int head_;
  const int kv_head_;
  float largest_ = -FLT_MAX;
  float total_ = 0;
  float sums_[kMaxHeadDim];
};

// Threads count (slot of one token, head).
template <DType kType>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    repair(const __grid_constant__ AttendParams params, const int64_t rows) {
  if (params.saw_nan != nullptr && *params.saw_nan == 0) return;
  for (int64_t row = blockIdx.x * kThreads + threadIdx.x; row < rows; row += gridDim.x * kThreads) {
    const QueryTile tile = params.tile(static_cast<int>(row / params.shape.heads), 1);
    if (tile.rows == 0 || tile.first_position < 0) continue;
    Row<kType>(params, tile, static_cast<int>(row % params.shape.heads)).repair();
  }
}

}  // namespace

void repair_rows(const Context& context, const AttendParams& params) {
  const int64_t rows = int64_t{params.slots(1)} * params.shape.heads;
  const int64_t blocks =
      lesser<int64_t>(ceil_div(rows, kThreads),
                      gpu::device_info(context.device).multiprocessors * kBlocksPerMultiprocessor);
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch(context, repair<type.value>, {gpu::grid_size(blocks), kThreads}, params, rows);
  });
}

}  // namespace skiptile::topk
