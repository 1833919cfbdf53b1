// The engine's consumer, for tiles of which each token sees its own part.
#pragma once

#include "attention/forward/hopper/consumer.cuh"

namespace skiptile::topk {

template <int kBoxes, int kTokens>
struct TokenRules {
  static constexpr int kWriters = gpu::kWarpSize;
  // The first two marks begin a bit for each warp: one of its rows sees a key of the tile, or
  // misses one. Away from the diagonal, a token sees all of a box or none.
  static constexpr unsigned kSees = 1;
  static constexpr unsigned kMisses = kSees << kTokens / 16;
  static constexpr unsigned kCutsBox = kMisses << kTokens / 16;
  static constexpr unsigned kAllSeen = kMisses - kSees;

  unsigned marks;
  uint8_t seen[kBoxes][kTokens];  // of each 64 keys, from the first
};

// In its own register, where the compiler would copy the whole array.
__device__ __forceinline__ void hide_if(float& logit, bool is_hidden) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mov.f32 %0, 0fFF800000; }"
               : "+f"(logit)
               : "r"(int{is_hidden}));
}

template <DType kType, class T>
class MaskedConsumer : engine::hopper::Consumer<kType, T> {
  using Base = engine::hopper::Consumer<kType, T>;

 public:
  using Base::Base;

  __device__ __forceinline__ void run() {
    this->for_jobs([&](int key_tiles) {
      Softmax softmax;
      Sums sums = {};
      attend(key_tiles, softmax, sums);
      this->finish(this->slot_, {softmax.row_sum(0), softmax.row_sum(1)}, sums);
    });
  }

 private:
  using Base::await_turn, Base::finish_values, Base::first_row, Base::multiply_keys,
      Base::multiply_values, Base::pass_turn;
  using Base::group_, Base::k_, Base::params_, Base::shared_;
  using typename Base::Logits, typename Base::Softmax, typename Base::Sums, typename Base::Weights;
  using Rules = typename T::Rules;

  // Every tile but the first has a turn, whether or not this warpgroup sees it. A run of seen tiles
  // is a loop of its own, because ptxas serialises products that a branch may skip.
  __device__ __forceinline__ void attend(int key_tiles, Softmax& softmax, Sums& sums) {
    Logits logits;
    Weights weights;
#pragma unroll 1
    for (int left = key_tiles; left > 0; --left) {
      unsigned marks = await_keys();
      const bool has_turn = left != key_tiles;
      if (has_turn) await_turn();
      if (group_sees(marks)) {
        multiply_keys(logits);
        if (has_turn) pass_turn();
        if (weigh<0>(marks, logits, softmax)) softmax.rescale(sums);
        marks = --left > 0 ? await_keys() : 0;
        engine::pack_weights<kType>(logits, weights);
#pragma unroll 1
        while (group_sees(marks)) {
          await_turn();
          multiply_keys(logits);
          multiply_values(weights, sums);
          pass_turn();
          const bool moved = weigh<1>(marks, logits, softmax);
          marks = --left > 0 ? await_keys() : 0;
          finish_values(weights, sums);
          if (moved) softmax.rescale(sums);
          engine::pack_weights<kType>(logits, weights);
        }
        // The run's last product takes the turn of the unseen tile that ends it.
        if (left > 0) await_turn();
        multiply_values(weights, sums);
        if (left > 0) pass_turn();
        finish_values(weights, sums);
        if (left == 0) return;
      } else if (has_turn) {
        pass_turn();
      }
      this->release_keys();
      this->pass_values();
    }
  }

  // Returns the tile's marks.
  __device__ __forceinline__ unsigned await_keys() const {
    shared_.k_ring.full[k_.stage].wait(k_.parity);
    return shared_.rules[k_.stage].marks;
  }

  __device__ __forceinline__ bool group_sees(unsigned marks) const {
    return __any_sync(gpu::kAllLanes, marks & 0xF * Rules::kSees << 4 * group_);
  }

  // Waits for the logits, with kPending later products still in flight. A warp that sees nothing
  // skips the softmax.
  template <int kPending>
  __device__ __forceinline__ bool weigh(unsigned marks, Logits& logits, Softmax& softmax) {
    marks >>= first_row() / 16;
    const bool is_blind = !__any_sync(gpu::kAllLanes, marks & Rules::kSees);
    ptx::wgmma_wait<kPending>();
    ptx::pin(logits);
    if (!is_blind && (marks & Rules::kMisses)) hide(logits);
    this->release_keys();
    bool moved = false;
    if (is_blind) {
      Base::clear(logits);
    } else {
      moved = softmax.weigh(logits, params_.log2_scale);
    }
    ptx::pin(logits);
    return moved;
  }

  __device__ __forceinline__ void hide(Logits& logits) const {
    constexpr int kBoxValues = engine::kBlockKeys / 2;
    const Rules& rules = shared_.rules[k_.stage];
    const auto token = [&](int half) {
      return params_.schedule.tile.heads.quotient(first_row() + engine::row_of_half(half));
    };
    const auto hide_where = [&](int box, auto is_hidden) {
#pragma unroll
      for (int value = 0; value < kBoxValues; ++value) {
        hide_if(logits[box * kBoxValues + value],
                is_hidden(engine::half_of(value), engine::column_step(value)));
      }
    };
#pragma unroll
    for (int box = 0; box < T::kKeys / engine::kBlockKeys; ++box) {
      const int seen[] = {rules.seen[box][token(0)], rules.seen[box][token(1)]};
      if ((rules.marks & Rules::kCutsBox) == 0) {
        hide_where(box, [&](int half, int) { return seen[half] == 0; });
      } else {
        const int ends[] = {seen[0] - engine::first_column(), seen[1] - engine::first_column()};
        hide_where(box, [&](int half, int column) { return column >= ends[half]; });
      }
    }
  }
};

}  // namespace skiptile::topk
