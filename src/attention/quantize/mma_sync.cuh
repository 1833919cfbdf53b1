// A job in 8 bits on mma.sync. Both products are in integers, which every GPU from Ampere on
// multiplies at least as fast as e4m3.
#pragma once

#include "attention/forward/warp_attention.cuh"
#include "attention/quantize/rows.cuh"

namespace skiptile::attention {

// On a multiprocessor.
template <int kColumns>
inline constexpr int kQuantisedBlocks = kColumns == 64 ? 3 : 2;

template <int kColumns, int kStacks, class Rules>
class QuantisedJob {
 public:
  static constexpr int kThreads = 4 * gpu::kWarpSize;
  static constexpr int kRows = 4 * kStacks * 16;

  struct Step {
    int key;  // of its block; negative after the last
    Rules rules;
  };

  struct Block {
    CellTile<kBlockKeys, kColumns> k;
    CellTile<kColumns, kBlockKeys> v;
    BlockScales scales;
  };

  struct Storage {
    union {
      gpu::SwizzledTile<kRows, kColumns> rows;  // of q before the loop, and of out after it
      Block blocks[2];
    };
    RoundedQueries<kRows, kColumns> q;
    Work work;
    Step steps[3];
  };

  // The first warp calls plan(Step&) two blocks ahead.
  template <bool kScales, class Params, class Plan>
  __device__ __forceinline__ static void run(const Params& params, Storage& shared, Plan plan) {
    const Work& work = shared.work;
    const int first_row = threadIdx.x / gpu::kWarpSize * kStacks * 16;
    load_queries<kThreads>(shared.rows, params, work, threadIdx.x);
#pragma unroll 1
    for (int at = 0; at < 2 && first_row == 0; ++at) plan(shared.steps[at]);
    await_tile();
    QuantisedSums<LinearCoder, kColumns> sums[kStacks];
#pragma unroll
    for (int stack = 0; stack < kStacks; ++stack) {
      round_queries(params, work, shared.rows, shared.q, first_row + 16 * stack);
      sums[stack].start(params, shared.q.scales + first_row + 16 * stack);
    }
    __syncthreads();

    load_block(shared.blocks[0], params, work, shared.steps[0].key);
#pragma unroll 1
    for (unsigned tile = 0; shared.steps[tile % 3].key >= 0; ++tile) {
      await_tile();
      load_block(shared.blocks[(tile + 1) % 2], params, work, shared.steps[(tile + 1) % 3].key);
      if (own_row(0) == 0) plan(shared.steps[(tile + 2) % 3]);
      const Block& block = shared.blocks[tile % 2];
      const Rules& rules = shared.steps[tile % 3].rules;
      uint32_t weights[kStacks][kBlockKeys / 8];
#pragma unroll
      for (int first = 0; first < kStacks; first += kTogether) {
        float products[kTogether][kBlockKeys / 2];
        multiply_keys(shared.q.cells, own_row(first), block, products);
#pragma unroll
        for (int stack = first; stack < first + kTogether; ++stack) {
          float peaks[2];
          weigh_tile<LinearCoder, kScales>(
              products[stack - first], {block.scales.keys[lane_index() % 4]}, shared.q.scales,
              sums[stack].octaves, params, work, rules, rules.steps, [&] { return own_row(stack); },
              [] {}, peaks, weights[stack]);
          sums[stack].weigh(peaks);
        }
      }
      multiply_values(weights, block, params.shape.value_dim, sums);
    }
    __syncthreads();
#pragma unroll
    for (int stack = 0; stack < kStacks; ++stack) {
      fetch_near_rows(params, work, shared.rows, own_row(stack));
      sums[stack].store(params, work, shared.q.scales, shared.rows, own_row(stack));
      if (work.partial < 0) copy_rows_out(params, work, shared.rows, own_row(stack));
    }
  }

 private:
  // The stacks that share each read of k. A third block leaves registers for one.
  static constexpr int kTogether = kQuantisedBlocks<kColumns> == 3 ? 1 : kStacks;

  // Worked out anew, so that it holds no registers in the loop.
  __device__ __forceinline__ static int own_row(int stack) {
    return (gpu::fresh_thread_index() / gpu::kWarpSize * kStacks + stack) * 16;
  }

  __device__ __forceinline__ static void load_block(Block& block, const EngineParams& params,
                                                    const Work& work, int key) {
    constexpr int kScalesAt = BlockLayout{kColumns, false}.scales_at();
    static_assert(offsetof(Block, scales) == kScalesAt, "a block is copied as it lies");
    if (key < 0) return;
    const int own = 16 * gpu::fresh_thread_index();
    const uint8_t* from = params.block_at(work, key) + own;
    const uint32_t to = ptx::shared_address(&block) + own;
#pragma unroll
    for (int at = 0; at < kScalesAt; at += 16 * kThreads) ptx::copy_async(to + at, from + at);
    if (own < sizeof(BlockScales)) ptx::copy_async(to + kScalesAt, from + kScalesAt);
  }

  __device__ __forceinline__ static void multiply_keys(
      const CellTile<kRows, kColumns>& q, int first_row, const Block& block,
      float (&products)[kTogether][kBlockKeys / 2]) {
    const int lane = gpu::fresh_thread_index() % gpu::kWarpSize;
    const uint32_t q_at =
        ptx::shared_address(&q) + cell_offset(first_row + lane % 16, lane / 16 * 16, kColumns);
    const uint32_t k_at = ptx::shared_address(&block.k) +
                          cell_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16, kColumns);
#pragma unroll
    for (int value = 0; value < kTogether * kBlockKeys / 2; ++value) {
      products[value / (kBlockKeys / 2)][value % (kBlockKeys / 2)] = LinearCoder::kZero;
    }
#pragma unroll
    for (int channel = 0; channel < kColumns; channel += 32) {
      uint32_t a[kTogether][4];
#pragma unroll
      for (int stack = 0; stack < kTogether; ++stack) {
        ptx::load_matrices(a[stack], q_at + cell_offset(16 * stack, channel, kColumns));
      }
#pragma unroll
      for (int key = 0; key < kBlockKeys; key += 16) {
        uint32_t b[4];
        ptx::load_matrices(b, k_at + cell_offset(key, channel, kColumns));
#pragma unroll
        for (int stack = 0; stack < kTogether; ++stack) {
          ptx::integer_mma<DType::kInt8>(products[stack] + key / 2, a[stack], b);
          ptx::integer_mma<DType::kInt8>(products[stack] + key / 2 + 4, a[stack], b + 2);
        }
      }
    }
  }

  __device__ __forceinline__ static void multiply_values(
      const uint32_t (&weights)[kStacks][kBlockKeys / 8], const Block& block, int value_dim,
      QuantisedSums<LinearCoder, kColumns> (&sums)[kStacks]) {
    const auto multiply = [&](int stack, const uint32_t(&b)[4], auto add) {
      float products[4] = {};
      ptx::integer_mma<DType::kUInt8>(products, weights[stack], b);
      ptx::integer_mma<DType::kUInt8>(products, weights[stack] + 4, b + 2);
      add(products);
    };
#pragma unroll
    for (int stack = 0; stack < kStacks; ++stack) {
      constexpr uint32_t kOnes = 0x01010101;
      multiply(stack, {kOnes, kOnes, kOnes, kOnes}, [&](const float* bits) {
        const int totals[] = {__float_as_int(bits[0]), 0, __float_as_int(bits[2])};
        sums[stack].add_weights(totals);
        sums[stack].expect_integers(block.scales.values, totals);
      });
    }
    const uint32_t v_at = ptx::shared_address(&block.v) + 16 * lane_index();
#pragma unroll
    for (int channel = 0; channel < kColumns; channel += 8) {
      // The branch also keeps ptxas from starting on every product at once, and spilling.
      if (channel > 0 && channel % (64 / kStacks) == 0 && channel >= value_dim) return;
      uint32_t b[4];
      ptx::load_matrices(b, v_at + cell_offset(channel, 0, kBlockKeys));
#pragma unroll
      for (int stack = 0; stack < kStacks; ++stack) {
        multiply(stack, b, [&](const float* products) {
          sums[stack].template add<4>(channel / 2, products);
        });
      }
    }
  }
};

}  // namespace skiptile::attention
