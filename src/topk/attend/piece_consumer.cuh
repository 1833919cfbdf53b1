// A warp that holds 16 of a job's (token, head) pairs, and multiplies the pieces that they chose.
#pragma once

#include "attention/forward/warp_attention.cuh"
#include "topk/attend/piece_ring.cuh"
#include "topk/attend/warp_rows.cuh"

namespace skiptile::topk {

template <DType kType, int kColumns>
class PieceConsumer {
 public:
  __device__ __forceinline__ PieceConsumer(const Block<kColumns>& block, ptx::RingPosition<>& ring)
      : block_(block), params_(block.params), ring_(ring) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int pair = threadIdx.x / gpu::kWarpSize * 16 + engine::row_of_half(half);
      tokens_[half] = pair / params_.plan.padded_group;
    }
    own_tokens_ = __reduce_or_sync(gpu::kAllLanes, 1U << tokens_[0] | 1U << tokens_[1]);
  }

 protected:
  __device__ __forceinline__ PieceInfo await_piece() {
    block_.header.full[ring_.stage].wait(ring_.parity);
    return block_.header.pieces[ring_.stage];
  }

  __device__ __forceinline__ void pass_piece() {
    block_.header.empty[ring_.stage].arrive();
    ring_.advance(block_.loading.stages);
  }

  __device__ __forceinline__ void take_alone(PieceInfo piece) {
    if (piece.tokens & own_tokens_) {
      const auto& [k, v] = block_.stage(ring_.stage).operands;
      warp_.multiply_keys(k, [&](uint32_t* a, int, int step) {
#pragma unroll
        for (int part = 0; part < 4; ++part) a[part] = queries_[4 * step + part];
      });
      hide(piece);
      warp_.multiply_values(v, params_.log2_scale);
    }
    pass_piece();
  }

  __device__ __forceinline__ void hide(PieceInfo piece) {
    if ((own_tokens_ & ~piece.tokens) == 0 && piece.first_key < 0) return;
    const auto chose = [&](int half) { return (piece.tokens >> tokens_[half] & 1) != 0; };
    if (piece.first_key < 0) {
      return engine::hide_from(warp_.logits[0], {chose(0) * kPieceKeys, chose(1) * kPieceKeys});
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [begin, end] = params_.reach(block_.job.tile.first_position + tokens_[half]);
      const engine::Interval seen{begin - piece.first_key, end - piece.first_key};
      engine::hide_outside(warp_.logits[0], half, chose(half) ? seen : engine::Interval{});
    }
  }

  __device__ __forceinline__ Pair pair_of(int half) const {
    const int pair = threadIdx.x / gpu::kWarpSize * 16 + engine::row_of_half(half);
    const int member = pair - tokens_[half] * params_.plan.padded_group;
    const bool exists = block_.answers(tokens_[half]) && member < params_.group;
    return {tokens_[half], exists ? block_.job.kv_head * params_.group + member : -1};
  }

  const Block<kColumns>& block_;
  const AttendParams& params_;
  ptx::RingPosition<>& ring_;
  uint32_t own_tokens_;
  uint32_t queries_[kColumns / 4];
  engine::WarpAttention<kType, kColumns, 1, kPieceKeys> warp_;

 private:
  int tokens_[2];
};

}  // namespace skiptile::topk
