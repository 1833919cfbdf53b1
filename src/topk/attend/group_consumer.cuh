// A consumer in a Hopper warpgroup. A piece that few of the four warps want goes to mma.sync. Any
// other goes to wgmma, which reads it from shared memory once for all. The two instructions hold
// their sums in the same registers, and round alike.
#pragma once

#include "cuda/tile_products.cuh"
#include "topk/attend/piece_consumer.cuh"

namespace skiptile::topk {

// Among the four lanes that share a row, word j of lane i becomes word i of lane j. Memory then
// sees 16 bytes from each lane.
__device__ __forceinline__ void trade_words(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool is_later = (lane_index() & distance) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      uint32_t& first = words[low];
      uint32_t& second = words[low + distance];
      const uint32_t theirs = __shfl_xor_sync(gpu::kAllLanes, is_later ? first : second, distance);
      first = is_later ? theirs : first;
      second = is_later ? second : theirs;
    }
  }
}

// Tells the consumers what to do with a piece, for a loader. Each lane stands for a warp.
class Casting {
 public:
  __device__ explicit Casting(const AttendPlan& plan) {
    const int pair = 16 * lane_index();
    if (lane_index() >= plan.warps - 1) return;
    tokens_ = (2U << (pair + 15) / plan.padded_group) - (1U << pair / plan.padded_group);
  }

  __device__ __forceinline__ PieceInfo operator()(uint32_t tokens) const {
    const uint32_t wanting = __ballot_sync(gpu::kAllLanes, (tokens & tokens_) != 0);
    const uint32_t group = 0xFU << lane_index() / 4 * 4;
    const uint32_t together =
        __ballot_sync(gpu::kAllLanes, __popc(wanting & group) >= kLeastSharers);
    return {.tokens = tokens, .idle = ~(wanting | together), .together = together};
  }

 private:
  // With two, the warps lose more by waiting for each other than they gain.
  static constexpr int kLeastSharers = 3;

  uint32_t tokens_ = 0;
};

template <DType kType, int kColumns>
class GroupConsumer : PieceConsumer<kType, kColumns> {
  using Base = PieceConsumer<kType, kColumns>;

 public:
  using Base::Base;

  __device__ __forceinline__ void run() {
    const uint32_t signs = params_.q_pair_signs();
    read_rows(params_.q, [&](int word, uint32_t pair) { queries_[word] = pair ^ signs; });
    for (PieceInfo piece = await_piece();; piece = await_piece()) {
      if (piece.together & warp_bit_) piece = take_together(piece);
      if (piece.idle & warp_bit_) {
        Base::pass_piece();
      } else if (piece.tokens != 0) {
        Base::take_alone(piece);
      } else {
        break;
      }
    }
    Base::pass_piece();
    write_out();
  }

 private:
  using Base::await_piece, Base::block_, Base::pair_of, Base::params_, Base::queries_, Base::ring_,
      Base::warp_;
  using Tile = gpu::SwizzledTile<kPieceKeys, kColumns>;
  using Weights = uint32_t[kPieceKeys / 4];

  static constexpr int kVectors = kColumns / 32;  // of a lane, in each of its rows

  // Null for a row that only pads.
  __device__ __forceinline__ uint4* own_vectors(const Heads& tensor, int half) const {
    const auto [token, head] = pair_of(half);
    if (head < 0) return nullptr;
    const int64_t row = tensor.offset(0, block_.job.tile.first_row + token, head);
    return reinterpret_cast<uint4*>(static_cast<uint16_t*>(tensor.data) + row) + lane_index() % 4;
  }

  // Calls take(word, two elements) in the order of an A operand, which is that of the sums.
  template <class Take>
  __device__ __forceinline__ void read_rows(const Heads& tensor, Take take) const {
    uint4 vectors[2][kVectors] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4* from = own_vectors(tensor, half);
#pragma unroll
      for (int at = 0; at < kVectors; ++at) {
        if (from != nullptr) vectors[half][at] = from[4 * at];
      }
    }
#pragma unroll
    for (int at = 0; at < 2 * kVectors; ++at) {
      const uint4 vector = vectors[at % 2][at / 2];
      uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
      trade_words(words);
#pragma unroll
      for (int chunk = 0; chunk < 4; ++chunk) take(at / 2 * 8 + 2 * chunk + at % 2, words[chunk]);
    }
  }

  __device__ __forceinline__ void write_out() {
    const QueryTile& tile = block_.job.tile;
    auto& sums = warp_.sums[0];
    engine::LogSum rows[2];
    end_softmax(params_, warp_.softmax[0], sums, rows);
    AttendParams::Blend blends[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [token, head] = pair_of(half);
      if (head < 0) continue;
      if (params_.blends()) blends[half] = params_.blend(tile, token, head);
      if (engine::first_column() != 0) continue;
      params_.store_lse(params_.lse.offset(0, tile.first_row + token, head), rows[half].log2());
    }
    if (params_.blends()) {
      read_rows(params_.out, [&](int word, uint32_t held) {
        blend_pair<kType>(blends[word % 2], held, sums + 2 * word);
      });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4* to = own_vectors(params_.out, half);
#pragma unroll
      for (int at = 0; at < kVectors; ++at) {
        uint32_t words[4];
#pragma unroll
        for (int chunk = 0; chunk < 4; ++chunk) {
          const float* own = sums + 16 * at + 4 * chunk + 2 * half;
          words[chunk] = gpu::pack_halves<kType>(own[0], own[1]);
        }
        trade_words(words);
        if (to != nullptr) to[4 * at] = {words[0], words[1], words[2], words[3]};
      }
    }
  }

  // Takes a run of pieces, and returns the one after it. A piece's softmax overlaps the product
  // with the last one's v.
  __device__ __forceinline__ PieceInfo take_together(PieceInfo piece) {
    auto& softmax = warp_.softmax[0];
    Weights weights;
    multiply_keys();
    if (weigh<0>(piece)) softmax.rescale(warp_.sums[0]);
    while (true) {
      engine::pack_weights<kType>(warp_.logits[0], weights);
      const int last = ring_.stage;
      ring_.advance(block_.loading.stages);
      piece = await_piece();
      if ((piece.together & warp_bit_) == 0) {
        multiply_values(last, weights);
        finish_values(last, weights);
        return piece;
      }
      multiply_keys();
      multiply_values(last, weights);
      const bool moved = weigh<1>(piece);
      // A wait that passes at once keeps ptxas from moving the next above the exponentials.
      block_.header.full[ring_.stage].wait(ring_.parity);
      finish_values(last, weights);
      if (moved) softmax.rescale(warp_.sums[0]);
    }
  }

  __device__ __forceinline__ void multiply_keys() {
    const ptx::MatrixDescriptor keys(ptx::shared_address(&block_.stage(ring_.stage).operands[0]));
    ptx::wgmma_fence();
    gpu::multiply_rows<kType, kColumns>(warp_.logits[0], queries_, keys);
    ptx::wgmma_commit();
  }

  // Waits for the logits, with kPending later products still in flight.
  template <int kPending>
  __device__ __forceinline__ bool weigh(PieceInfo piece) {
    ptx::wgmma_wait<kPending>();
    ptx::pin(warp_.logits[0]);
    Base::hide(piece);
    const bool moved = warp_.softmax[0].weigh(warp_.logits[0], params_.log2_scale);
    ptx::pin(warp_.logits[0]);
    return moved;
  }

  __device__ __forceinline__ void multiply_values(int stage, Weights& weights) {
    const ptx::MatrixDescriptor values(ptx::shared_address(&block_.stage(stage).operands[1]),
                                       Tile::kPanelBytes);
    ptx::pin(weights);
    ptx::pin(warp_.sums[0]);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kPieceKeys / 16; ++step) {
      ptx::wgmma<kType, true, true>(warp_.sums[0], weights + 4 * step,
                                    values.at(16 * step * Tile::kRowBytes));
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void finish_values(int stage, Weights& weights) {
    ptx::wgmma_wait<0>();
    ptx::pin(weights);
    ptx::pin(warp_.sums[0]);
    block_.header.empty[stage].arrive();
  }

  const uint32_t warp_bit_ = 1U << gpu::warp_index();
};

}  // namespace skiptile::topk
