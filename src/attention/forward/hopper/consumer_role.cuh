// A warpgroup that attends with 64 of a job's rows: its way through jobs, rings and turns.
#pragma once

#include "attention/forward/hopper/storage.cuh"

namespace skiptile::attention::hopper {

template <class T>
class ConsumerRole {
 public:
  __device__ ConsumerRole(const EngineParams& params, Storage<T>& shared, int group)
      : params_(params), shared_(shared), group_(group) {}

 protected:
  // Calls attend(number of key tiles) for each job in which this warpgroup has rows.
  template <class Attend>
  __device__ __forceinline__ void for_jobs(Attend attend) {
    if (group_ == T::kConsumers - 1) pass_turn();
    for (unsigned count = 0;; ++count, slot_.advance()) {
      // In 8 bits, CUDA 12.8 has one register to carry from job to job, and would spill the slot.
      if constexpr (T::kQuantised) slot_ = JobPosition<T>::after(count);
      const int key_tiles = await_job(slot_);
      if (key_tiles < 0) return;
      if (has_rows(slot_)) {
        attend(key_tiles);
      } else {
        stand_by(key_tiles);
        finish_job(job_at(slot_));
      }
    }
  }

  __device__ __forceinline__ static void hand_over(Job& job) {
    if (job.staged_only) ptx::fence_for_async_reads();
    finish_job(job);
  }

  // Racecheck orders a lane's copies of near rows only by that lane's own arrival.
  __device__ __forceinline__ static void finish_job(Job& job) {
    T::kQuantised ? job.staged.arrive() : job.staged.arrive_as_warp();
  }

  __device__ __forceinline__ Job& job_at(const JobPosition<T>& slot) const {
    return shared_.jobs[slot.stage];
  }

  // Returns its number of key tiles, or -1 at the block's end.
  __device__ __forceinline__ int await_job(const JobPosition<T>& slot) const {
    Job& job = job_at(slot);
    job.planned.wait(slot.parity);
    const int key_tiles = uniform(job.key_tiles);
    if (key_tiles >= 0) job.has_queries.wait(slot.parity);
    return key_tiles;
  }
  __device__ __forceinline__ bool has_rows(const JobPosition<T>& slot) const {
    return 64 * group_ < uniform(params_.row_count(job_at(slot).work));
  }

  // A warpgroup without rows keeps the rings and the turns going, and leaves the tensor cores
  // alone.
  __device__ __forceinline__ void stand_by(int key_tiles) {
#pragma unroll 1
    for (int tile = 0; tile < key_tiles; ++tile) {
      shared_.k_ring.full[k_.stage].wait(k_.parity);
      release_keys();
      if (T::kChainsJobs || tile > 0) {
        await_turn();
        pass_turn();
      }
      pass_values();
    }
  }

  __device__ __forceinline__ void release_keys() {
    shared_.k_ring.empty[k_.stage].arrive();
    k_.advance();
  }
  __device__ __forceinline__ void pass_values() {
    shared_.v_ring.full[v_.stage].wait(v_.parity);
    shared_.v_ring.empty[v_.stage].arrive();
    v_.advance();
  }

  // Named barrier 1 + g joins warpgroup g with the one whose turn comes before.
  __device__ __forceinline__ void await_turn() const {
    if constexpr (T::kTakesTurns) ptx::named_barrier_sync(1 + group_, 2 * kWarpgroupThreads);
  }
  __device__ __forceinline__ void pass_turn() const {
    const int next = group_ + 1 == T::kConsumers ? 0 : group_ + 1;
    if constexpr (T::kTakesTurns) ptx::named_barrier_arrive(1 + next, 2 * kWarpgroupThreads);
  }

  __device__ __forceinline__ static int first_row(unsigned thread = threadIdx.x) {
    return (thread - kWarpgroupThreads) / gpu::kWarpSize * 16;
  }

  const EngineParams& params_;
  Storage<T>& shared_;
  const int group_;
  JobPosition<T> slot_;
  ptx::RingPosition<T::kKeyStages> k_;
  ptx::RingPosition<T::kValueStages> v_;
};

}  // namespace skiptile::attention::hopper
