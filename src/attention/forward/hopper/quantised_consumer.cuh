// A consumer that multiplies q and k in int8, and the weights and v in e4m3.
#pragma once

#include "attention/forward/hopper/consumer_role.cuh"

namespace skiptile::attention::hopper {

template <class T>
class QuantisedConsumer : public ConsumerRole<T> {
 public:
  using ConsumerRole<T>::ConsumerRole;

  __device__ __forceinline__ void run() {
    this->for_jobs([&](int key_tiles) {
      Job& job = job_at(slot_);
      auto& rows = shared_.q[slot_.buffer];
      round_queries(params_, job.work, rows, shared_.rounded_q, own_row());
      ptx::fence_for_async_reads();
      __syncwarp();
      fetch_near_rows(params_, job.work, rows, own_row());
      Sums sums;
      sums.start(params_, shared_.rounded_q.scales + own_row());
      if constexpr (T::kTakesTurns) {
        if (key_tiles > 0) attend_in_turns(key_tiles, sums);
      } else {
        attend_in_order(key_tiles, sums);
      }
      sums.store(params_, job.work, shared_.rounded_q.scales, rows, own_row());
      if (!job.staged_only && job.work.partial < 0)
        copy_rows_out(params_, job.work, rows, own_row());
      this->hand_over(job);
    });
  }

 private:
  using Role = ConsumerRole<T>;
  using Role::await_turn, Role::first_row, Role::job_at, Role::pass_turn;
  using Role::group_, Role::k_, Role::params_, Role::shared_, Role::slot_, Role::v_;
  static constexpr int kColumns = T::kHeadDim;
  static constexpr int kBoxes = T::kKeys / kBlockKeys;
  // As many channels of v as the registers let one product take. The last takes the ones too.
  static constexpr int kPartColumns = kColumns == 128 && T::kConsumers < 3 ? 128 : 64;
  static_assert(!T::kTakesTurns || kPartColumns == kColumns, "a turn has one product with v");
  using Products = int[T::kKeys / 2];
  using Weights = uint32_t[T::kKeys / 8];
  using Sums = QuantisedSums<LogCoder, kColumns>;
  using Part = float[kPartColumns / 2];
  using LastPart = float[(kPartColumns + BlockLayout::kOnes) / 2];

  // Worked out anew, so that it holds no registers in the loops.
  __device__ __forceinline__ static int own_row() { return first_row(gpu::fresh_thread_index()); }

  // The other warpgroups keep the tensor cores busy.
  __device__ __forceinline__ void attend_in_order(int key_tiles, Sums& sums) {
#pragma unroll 1
    for (int left = key_tiles; left > 0; --left) {
      Products products;
      Weights weights;
      float peaks[2];
      shared_.k_ring.full[k_.stage].wait(k_.parity);
      multiply_keys(products);
      weigh(products, sums, peaks, weights);
      shared_.v_ring.full[v_.stage].wait(v_.parity);
#pragma unroll
      for (int first = 0; first + kPartColumns < kColumns; first += kPartColumns) {
        Part part;
        multiply_values(weights, first, part);
        if (first == 0) sums.weigh(peaks);
        ptx::wgmma_wait<0>();
        ptx::pin(part);
        sums.template add<kPartColumns / 2>(first / 2, part);
      }
      LastPart part;
      multiply_values(weights, kColumns - kPartColumns, part);
      if (kPartColumns == kColumns) sums.weigh(peaks);
      finish_values<0>(weights, part, sums);
    }
  }

  // Each turn issues the product with the last tile's V and the one with this tile's K. The first
  // is added up under the second, and the softmax runs under the other warpgroup's turn.
  __device__ __forceinline__ void attend_in_turns(int key_tiles, Sums& sums) {
    Products products;
    Weights weights;
    LastPart part;
    float peaks[2];
    shared_.k_ring.full[k_.stage].wait(k_.parity);
    multiply_keys(products);
#pragma unroll 1
    for (int left = key_tiles - 1;; --left) {
      weigh(products, sums, peaks, weights);
      sums.weigh(peaks);
      shared_.v_ring.full[v_.stage].wait(v_.parity);
      if (left == 0) break;
      await_turn();
      multiply_values(weights, 0, part);
      shared_.k_ring.full[k_.stage].wait(k_.parity);
      multiply_keys(products);
      pass_turn();
      finish_values<1>(weights, part, sums);
    }
    multiply_values(weights, 0, part);
    finish_values<0>(weights, part, sums);
  }

  __device__ __forceinline__ void multiply_keys(Products& products) {
    using Descriptor = ptx::CellDescriptor<kColumns>;
    const uint32_t zero = kColumns > 128 ? k_.stage / 256 : 0;  // as in Consumer::multiply_keys()
    const Descriptor queries(ptx::shared_address(&shared_.rounded_q) + 64 * group_ * kColumns +
                             zero);
    const Descriptor keys(ptx::shared_address(&shared_.k[k_.stage]));
    ptx::wgmma_fence();
    ptx::int8_wgmma<false>(products, queries.at(0), keys.at(0));
#pragma unroll
    for (int channel = 32; channel < kColumns; channel += 32) {
      const int at = cell_offset(0, channel, kColumns);
      ptx::int8_wgmma<true>(products, queries.at(at), keys.at(at));
    }
    ptx::wgmma_commit();
  }

  // Waits for the products.
  __device__ __forceinline__ void weigh(Products& products, const Sums& sums, float (&peaks)[2],
                                        Weights& weights) {
    const typename T::Rules& rules = shared_.rules[k_.stage];
    const int steps = rules.steps;
    float key_scales[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      key_scales[box] = shared_.k[k_.stage].scales[box].keys[lane_index() % kKeyGroups];
    }
    ptx::wgmma_wait<0>();
    ptx::pin(products);
    weigh_tile<LogCoder, T::kScales>(
        products, key_scales, shared_.rounded_q.scales, sums.octaves, params_, job_at(slot_).work,
        rules, steps, [] { return own_row(); }, [&] { shared_.k_ring.empty[k_.stage].arrive(); },
        peaks, weights);
    k_.advance();
  }

  template <int kCount>
  __device__ __forceinline__ void multiply_values(Weights& weights, int first_column,
                                                  float (&part)[kCount]) {
    const auto& tile = shared_.v[v_.stage];
    const ptx::CellDescriptor<kBlockKeys> values(ptx::shared_address(&tile));
    const auto at = [&](int key) {
      return values.at(key / kBlockKeys * sizeof(tile.boxes[0]) +
                       cell_offset(first_column, key % kBlockKeys, kBlockKeys));
    };
    ptx::pin(weights);
    ptx::wgmma_fence();
    ptx::float8_wgmma<false>(part, weights, at(0));
#pragma unroll
    for (int key = 32; key < T::kKeys; key += 32) {
      ptx::float8_wgmma<true>(part, weights + key / 8, at(key));
    }
    ptx::wgmma_commit();
  }

  // With kPending later products still in flight.
  template <int kPending>
  __device__ __forceinline__ void finish_values(Weights& weights, LastPart& part, Sums& sums) {
    ptx::wgmma_wait<kPending>();
    ptx::pin(weights);
    ptx::pin(part);
    shared_.v_ring.empty[v_.stage].arrive();
    v_.advance();
    sums.template add<kPartColumns / 2>((kColumns - kPartColumns) / 2, part);
    sums.add_weights(part + kPartColumns / 2);
  }
};

}  // namespace skiptile::attention::hopper
