// Tokens that share a tensor core's product give each other's keys a weight of zero, and zero times
// a NaN or an infinity of v is NaN. Preventing that would slow every call. So a row that came out
// NaN is computed again by one thread, which reads only the keys that the row attends to.
#include <algorithm>

#include "attention/softmax/softmax.cuh"
#include "cuda/early_launch.cuh"
#include "topk/attend/attend.h"

namespace skiptile::topk {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerMultiprocessor = 4;

struct Branches {
  AttendParams of[kBranches];
  int count;
};

// One head of one token, in one branch.
template <DType kType>
class Row {
 public:
  __device__ Row(const AttendParams& params, int slot, int head)
      : params_(params),
        tile_(params.branch_tile(slot, 1)),
        head_(head),
        kv_head_(head / params.group) {}

  // Adds the row, times its gate, to `result`. Gives up once `most_nans` of its channels are NaN.
  __device__ bool add_to(float* result, int most_nans) {
    const int head_dim = params_.shape.head_dim;
#pragma unroll 1
    for (int channel = 0; channel < head_dim; ++channel) sums_[channel] = 0;
    const int size = params_.rules.block.value();
    const auto [begin, end] = params_.reach(tile_.k_begin < 0 ? -1 : position());
    for (int block = block_after(begin / size - 1); block * size < end;
         block = block_after(block)) {
      for (int key = greater(block * size, begin); key < lesser((block + 1) * size, end); ++key) {
        if (params_.is_real(tile_, key) && attend(key) >= most_nans) return false;
      }
    }
    const float gate =
        params_.gates.data == nullptr ? 1.0F : params_.gate(params_.branch, tile_, 0, head_);
#pragma unroll 1
    for (int channel = 0; channel < head_dim; ++channel) {
      result[channel] += gate * (total_ == 0 ? 0.0F : __fdividef(sums_[channel], total_));
    }
    return true;
  }

 private:
  __device__ int position() const { return tile_.first_position; }

  __device__ static float read(const Heads& tensor, int64_t row, int channel) {
    return load_float(tensor.data, kType, row + channel * tensor.channel_stride);
  }

  // The row's next block, or one after its own. A list may be in any order, and may repeat.
  __device__ int block_after(int block) const {
    if (!params_.is_sparse(position()) || !params_.follows_lists(tile_)) return block + 1;
    int64_t next = params_.rules.block.quotient(position()) + 1;
    for (int at = 0; at < params_.lists.count; ++at) {
      const int64_t listed = params_.lists.entries.index(kv_head_, tile_.first_row, at);
      if (listed > block) next = lesser(next, listed);
    }
    return static_cast<int>(next);
  }

  // Returns how many of the sums are NaN by now.
  __device__ int attend(int key) {
    const RowPlace k = params_.row_place(params_.k, tile_, key, kv_head_);
    const RowPlace v = params_.row_place(params_.v, tile_, key, kv_head_);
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
  float sums_[engine::kMaxHeadDim];
};

template <DType kType>
__device__ void repair_row(const Branches& branches, int slot, int head) {
  const AttendParams& params = branches.of[0];
  const QueryTile tile = params.tile(slot, 1);
  if (tile.rows == 0 || tile.first_position < 0) return;
  const Heads& out = params.out;
  const int64_t first = params.query_offset(out, tile, 0, head);
  float result[engine::kMaxHeadDim];
  int spoiled = 0;
#pragma unroll 1
  for (int channel = 0; channel < params.shape.head_dim; ++channel) {
    spoiled += isnan(load_float(out.data, kType, first + channel * out.channel_stride));
    result[channel] = 0;
  }
  if (spoiled == 0) return;
#pragma unroll 1
  for (int branch = 0; branch < branches.count; ++branch) {
    // If it gives up, each NaN is the row's own.
    if (!Row<kType>(branches.of[branch], slot, head).add_to(result, spoiled)) return;
  }
#pragma unroll 1
  for (int channel = 0; channel < params.shape.head_dim; ++channel) {
    store_float(out.data, kType, first + channel * out.channel_stride, result[channel]);
  }
}

// Threads count (slot of one token, head).
template <DType kType>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    repair(const __grid_constant__ Branches branches, const int64_t rows) {
  const AttendParams& params = branches.of[0];
  gpu::await_previous_kernel();
  if (params.saw_nan != nullptr && *params.saw_nan == 0) return;
  for (int64_t row = blockIdx.x * kThreads + threadIdx.x; row < rows; row += gridDim.x * kThreads) {
    repair_row<kType>(branches, static_cast<int>(row / params.shape.heads),
                      static_cast<int>(row % params.shape.heads));
  }
}

}  // namespace

void repair_rows(const Context& context, std::span<const AttendParams> branches) {
  Branches copies{.count = static_cast<int>(branches.size())};
  std::ranges::copy(branches, copies.of);
  const AttendParams& params = branches[0];
  const int64_t rows = int64_t{params.slots(1)} * params.shape.heads;
  const int64_t blocks =
      lesser<int64_t>(ceil_div(rows, kThreads),
                      gpu::device_info(context.device).multiprocessors * kBlocksPerMultiprocessor);
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch_chained(context, true, repair<type.value>, {gpu::grid_size(blocks), kThreads},
                        copies, rows);
  });
}

}  // namespace skiptile::topk
