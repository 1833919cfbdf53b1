#include "attention/plan/prepare.h"
#include "cuda/block_scan.cuh"
#include "cuda/early_launch.cuh"
#include "cuda/warp.cuh"

namespace skiptile::attention {
namespace {

constexpr int kThreads = 512;

// Blocks have roles, so that the latencies of the steps do not add up.
struct Roles {
  int mark_blocks;
  int segment_blocks;  // one for each paged sequence, or else a thread for each
  int token_blocks;
};

__device__ void write_segments(const EngineCall& call, int block) {
  const SequenceMask& mask = call.mask.sequences;
  const int index = call.paged() ? block : block * kThreads + threadIdx.x;
  if (index >= mask.count) return;
  Segment segment = find_segment(call, index);
  if (call.paged()) {
    const bool good = pages_are_good(call, index, segment, threadIdx.x, kThreads);
    if (!__syncthreads_and(good)) segment.keys = {};
    if (threadIdx.x != 0) return;
  }
  mask.segments[index] = segment;
  if (mask.packed) call.sequences.report_faults(index, mask.count);
}

__device__ void clear_tokens(const EngineCall& call, int block) {
  const int token = block * kThreads + threadIdx.x;
  gpu::share_items(
      token, token < call.shape.queries && is_outside_sequences(call, token),
      [&](int outside, int lane) { clear_token(call, outside, lane, gpu::kWarpSize); });
}

__device__ void number_tiles(const EngineCall& call) {
  const SequenceMask& mask = call.mask.sequences;
  if (threadIdx.x == 0) mask.first_tiles[0] = 0;
  int64_t before = 0;
  for (int first = 0; first < mask.count; first += kThreads) {
    const int index = first + threadIdx.x;
    const auto [through, total] =
        gpu::scan_block<int64_t>(index < mask.count ? tile_count(call, index) : 0);
    if (index < mask.count) mask.first_tiles[index + 1] = bounded_tiles(call, before + through);
    before += total;
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    prepare(const __grid_constant__ EngineCall call, const Roles roles) {
  gpu::let_next_kernel_start();
  int block = blockIdx.x;
  if (block < roles.mark_blocks) {
    const int64_t index = int64_t{block} * kThreads + threadIdx.x;
    if (index < int64_t{call.shape.batch} * key_mark_count(call.shape.keys)) {
      write_key_mark(call, index);
    }
  } else if ((block -= roles.mark_blocks) < roles.segment_blocks) {
    write_segments(call, block);
  } else if ((block -= roles.segment_blocks) < roles.token_blocks) {
    clear_tokens(call, block);
  } else {
    if (threadIdx.x == 0) *call.next_job = 0;
    if (call.mask.sequences.ragged) number_tiles(call);
  }
}

}  // namespace

void launch_prepare(const Context& context, const EngineCall& call) {
  const SequenceMask& mask = call.mask.sequences;
  Roles roles{};
  if (call.key_marks != nullptr) {
    const int64_t marks = int64_t{call.shape.batch} * key_mark_count(call.shape.keys);
    roles.mark_blocks = static_cast<int>(gpu::grid_size(ceil_div(marks, kThreads)));
  }
  if (call.finds_segments) {
    roles.segment_blocks = call.paged() ? mask.count : ceil_div(mask.count, kThreads);
  }
  if (mask.ragged) roles.token_blocks = ceil_div(call.shape.queries, kThreads);
  const int64_t blocks = int64_t{1} + roles.mark_blocks + roles.segment_blocks + roles.token_blocks;
  gpu::launch(context, prepare, {gpu::grid_size(blocks), kThreads}, call, roles);
}

}  // namespace skiptile::attention
