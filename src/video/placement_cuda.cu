// A block moves a run of one head's tokens that are consecutive in the placed order. In the
// original order those are a few runs too, one for each frame, so both sides stay friendly to DRAM.
#include "cuda/launch.cuh"
#include "video/placement.h"

namespace skiptile::video {
namespace {

constexpr int kThreads = 128;
constexpr int kRowsInFlight = 2;

// The grid's x counts (batch, outer, inner), where inner is whichever of heads and token tiles lies
// closer together in memory; its y counts the tensors.
template <class Word>
__global__ void __launch_bounds__(kThreads)
    move_rows(const __grid_constant__ PlacementParams params, const Divisor inner_count,
              const Divisor outer_count) {
  const auto [rest, inner] = inner_count.divide(blockIdx.x);
  const auto [batch, outer] = outer_count.divide(rest);
  const int head = params.heads_adjacent ? inner : outer;
  const int tile = params.heads_adjacent ? outer : inner;
  const int first = tile * kRowsInFlight * blockDim.y + threadIdx.y;
  const auto& [from, to] = params.moves[blockIdx.y];
  const bool temporal = params.is_temporal(batch, head);
  if (!temporal && params.temporal_only) return;
  const bool placing = params.direction == Direction::kPlace;

  for (int64_t word = threadIdx.x; word < params.row.words; word += blockDim.x) {
    const std::byte* source = from.row(batch, 0, head) + word * from.word_stride;
    std::byte* target = to.row(batch, 0, head) + word * to.word_stride;
    Word values[kRowsInFlight];
    int target_tokens[kRowsInFlight];
#pragma unroll
    for (int slot = 0; slot < kRowsInFlight; ++slot) {
      const int placed = first + slot * blockDim.y;
      const int original = temporal ? params.order.original(placed) : placed;
      target_tokens[slot] = placing ? placed : original;
      if (placed >= params.tokens) continue;
      values[slot] =
          *reinterpret_cast<const Word*>(source + (placing ? original : placed) * from.strides[1]);
    }
#pragma unroll
    for (int slot = 0; slot < kRowsInFlight; ++slot) {
      if (target_tokens[slot] >= params.tokens) continue;
      *reinterpret_cast<Word*>(target + target_tokens[slot] * to.strides[1]) = values[slot];
    }
  }
}

}  // namespace

void run_cuda(const Context& context, const PlacementParams& params) {
  const dim3 block = gpu::row_block(params.row.words, kThreads);
  const int tiles = ceil_div(params.tokens, kRowsInFlight * block.y);
  const dim3 grid(gpu::grid_size(int64_t{tiles} * params.batch * params.heads), params.move_count);
  gpu::with_word(params.row.word_bytes, [&]<class Word>(Word) {
    gpu::launch(context, move_rows<Word>, {grid, block}, params,
                Divisor(params.heads_adjacent ? params.heads : tiles),
                Divisor(params.heads_adjacent ? tiles : params.heads));
  });
}

}  // namespace skiptile::video
