// A consumer that multiplies in 16 bits.
#pragma once

#include "attention/forward/hopper/consumer_role.cuh"
#include "attention/forward/hopper/widener.cuh"
#include "attention/forward/row_tile.cuh"
#include "cuda/tile_products.cuh"

namespace skiptile::attention::hopper {

template <DType kType, class T>
class Consumer : public ConsumerRole<T> {
 public:
  using ConsumerRole<T>::ConsumerRole;

  __device__ __forceinline__ void run() {
    this->for_jobs([&](int key_tiles) {
      if constexpr (T::kWidens)
        fit_queries(params_, job_at(slot_).work, shared_.q[slot_.buffer], first_row(),
                    row_factors_);
      Softmax softmax;
      Sums sums = {};
      if (key_tiles > 0) attend(key_tiles, softmax, sums);
      finish(slot_, {softmax.row_sum(0), softmax.row_sum(1)}, sums);
    });
  }

 protected:
  using Role = ConsumerRole<T>;
  using Role::await_job, Role::await_turn, Role::first_row, Role::has_rows, Role::job_at,
      Role::pass_turn;
  using Role::group_, Role::k_, Role::params_, Role::shared_, Role::slot_, Role::v_;
  using QueryTile = typename T::QueryTile;
  using KeyTileData = typename T::KeyTileData;
  using ValueTileData = typename T::ValueTileData;
  using Softmax = OnlineSoftmax<kType>;
  using Logits = float[T::kKeys / 2];
  using Weights = uint32_t[T::kKeys / 4];
  using Sums = float[T::kValueDim / 2];
  static constexpr int kSteps = T::kHeadDim / 16;

  __device__ __forceinline__ void finish(const JobPosition<T>& slot, const LogSum (&weights)[2],
                                         Sums& sums) {
    Job& job = job_at(slot);
    const auto store = [&](auto type) {
      store_rows<type.value>(params_, job.work, weights, sums, shared_.q[slot.buffer], first_row(),
                             job.staged_only);
    };
    if constexpr (T::kWidens) {
      const float v_scale = params_.v_scale(job.work.kv_head);
#pragma unroll
      for (float& sum : sums) multiply_in_place(sum, v_scale);
      gpu::with_half_type(params_.dtype, store);
    } else {
      store(DTypeConstant<kType>{});
    }
    this->hand_over(job);
  }

  // Moves on to the next job and returns its number of key tiles, if this warpgroup has some there.
  __device__ __forceinline__ int enter_next_job() {
    JobPosition<T> next = slot_;
    next.advance();
    const int key_tiles = await_job(next);
    if (key_tiles <= 0 || !has_rows(next)) return 0;
    slot_ = next;
    shared_.k_ring.full[k_.stage].wait(k_.parity);
    return key_tiles;
  }

  // Each turn issues the product with this tile's K and the last tile's V. The softmax of the first
  // then overlaps the second, and the other warpgroups' turns. With kChainsJobs, the two tiles may
  // belong to two jobs, so this ends with the sums of the last job that it has entered.
  __device__ __forceinline__ void attend(int key_tiles, Softmax& softmax, Sums& sums) {
    if constexpr (T::kQInRegisters)
      gpu::read_operands(shared_.q[slot_.buffer], first_row(), q_parts_);
    Logits logits;
    Weights weights;
    shared_.k_ring.full[k_.stage].wait(k_.parity);
    if constexpr (T::kChainsJobs) await_turn();
    multiply_keys(logits);
    if constexpr (T::kChainsJobs) pass_turn();
    weigh<0>(logits, softmax);
    pack_weights<kType>(logits, weights);
    if (key_tiles > 1) shared_.k_ring.full[k_.stage].wait(k_.parity);

    LogSum ended[2];
#pragma unroll 1
    for (int left = key_tiles - 1;; --left) {
      const bool crosses = left == 0;
      if (crosses) {
        if (!T::kChainsJobs || (left = enter_next_job()) == 0) break;
        ended[0] = softmax.row_sum(0);
        ended[1] = softmax.row_sum(1);
        softmax = {};
      }
      await_turn();
      multiply_keys(logits);
      multiply_values(weights, sums);
      pass_turn();
      const bool moved = weigh<1>(logits, softmax);  // always, for a job's first tile
      // Waiting here also keeps ptxas from moving the wait for V's product above the exponentials.
      if (left != 1) shared_.k_ring.full[k_.stage].wait(k_.parity);
      finish_values(weights, sums);
      if (moved && crosses) {
        finish(slot_.previous(), ended, sums);
        clear(sums);
      } else if (moved) {
        softmax.rescale(sums);
      }
      pack_weights<kType>(logits, weights);
    }
    multiply_values(weights, sums);
    finish_values(weights, sums);
  }

  template <int kCount>
  __device__ __forceinline__ static void clear(float (&values)[kCount]) {
#pragma unroll
    for (int at = 0; at < kCount; ++at) asm volatile("mov.f32 %0, 0f00000000;" : "+f"(values[at]));
  }

  __device__ __forceinline__ void multiply_keys(Logits& logits) {
    const QueryTile& q = shared_.q[slot_.buffer];
    // A zero that seems to change, or ptxas would keep a wide head's descriptors on the stack.
    const uint32_t zero = T::kHeadDim > 128 ? k_.stage / 256 : 0;
    const ptx::MatrixDescriptor queries(ptx::shared_address(&q) + 64 * group_ * q.kRowBytes + zero);
    const ptx::MatrixDescriptor keys(ptx::shared_address(&shared_.k[k_.stage]));
    const auto issue = [&](int step, auto accumulate) {
      const uint64_t b = keys.at(KeyTileData::along(0, step));
      if constexpr (T::kQInRegisters) {
        ptx::wgmma<kType, accumulate.value, false>(logits, q_parts_ + 4 * step, b);
      } else {
        ptx::wgmma<kType, accumulate.value>(logits, queries.at(QueryTile::along(0, step)), b);
      }
    };
    ptx::wgmma_fence();
    issue(0, std::false_type{});
#pragma unroll
    for (int step = 1; step < kSteps; ++step) issue(step, std::true_type{});
    ptx::wgmma_commit();
  }

  // Waits for the logits, with kPending later products still in flight.
  template <int kPending>
  __device__ __forceinline__ bool weigh(Logits& logits, Softmax& softmax) {
    const typename T::Rules& rules = shared_.rules[k_.stage];
    const int steps = rules.steps;
    ptx::wgmma_wait<kPending>();
    ptx::pin(logits);
    if constexpr (T::kWidens) {
#pragma unroll
      for (int value = 0; value < T::kKeys / 2; ++value)
        multiply_in_place(logits[value], row_factors_[half_of(value)]);
    }
    if (steps != 0)
      apply_rules<T::kScales>(logits, params_, job_at(slot_).work, rules, steps, first_row());
    this->release_keys();
    const bool moved = softmax.weigh(logits, params_.log2_scale);
    ptx::pin(logits);
    return moved;
  }

  __device__ __forceinline__ void multiply_values(Weights& weights, Sums& sums) {
    shared_.v_ring.full[v_.stage].wait(v_.parity);
    const ptx::MatrixDescriptor values(ptx::shared_address(&shared_.v[v_.stage]),
                                       ValueTileData::kPanelBytes);
    ptx::pin(weights);
    ptx::pin(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < T::kKeys / 16; ++step) {
      ptx::wgmma<kType, true, true>(sums, weights + 4 * step,
                                    values.at(16 * step * ValueTileData::kRowBytes));
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void finish_values(Weights& weights, Sums& sums) {
    ptx::wgmma_wait<0>();
    ptx::pin(weights);
    ptx::pin(sums);
    shared_.v_ring.empty[v_.stage].arrive();
    v_.advance();
  }

  uint32_t q_parts_[4 * kSteps];
  float row_factors_[2];  // with e4m3 pages
};

}  // namespace skiptile::attention::hopper
