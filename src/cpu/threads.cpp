#include "cpu/threads.h"

#include <omp.h>

#include <algorithm>
#include <atomic>

#include "core/portable.h"
#include "cpu/interrupt.h"

namespace skiptile::cpu {
namespace {

// Waking the pool costs about as much as moving this many bytes.
constexpr int64_t kGrainBytes = int64_t{64} * 1024;
// An interrupt waits for the ranges that have begun.
constexpr int64_t kLongestRangeBytes = int64_t{16} << 20;

void run_in_turns(int64_t count, int64_t length, bool threaded, RangeBody body,
                  const void* closure) {
  std::atomic<int64_t> next = 0;
  std::atomic<bool> stopped = false;
#pragma omp parallel if (threaded)
  for (int64_t at = 0; !stopped && (at = next.fetch_add(length)) < count;) {
    body(closure, at, std::min(at + length, count));
    if (should_stop()) stopped = true;
  }
  if (stopped) throw Interrupted();
}

}  // namespace

int thread_count() { return omp_get_max_threads(); }

void run_ranges(int64_t count, int64_t cost, bool uneven, RangeBody body, const void* closure) {
  if (count <= 0) return;
  cost = std::max<int64_t>(cost, 1);
  const int64_t grain = ceil_div(kGrainBytes, cost);
  const int64_t threads = std::min<int64_t>(thread_count(), count / grain);
  const int64_t longest = ceil_div(kLongestRangeBytes, cost);
  if (threads <= 1 && (!uneven || count <= longest)) return body(closure, 0, count);
  // The team keeps its full size even for few ranges, because libgomp ends the threads it drops.
  if (uneven) {
    const int64_t length = std::clamp(count / (64 * threads), grain, longest);
    return run_in_turns(count, length, threads > 1, body, closure);
  }
  const int64_t length = ceil_div(count, threads);
#pragma omp parallel for schedule(static, 1)
  for (int64_t at = 0; at < count; at += length) body(closure, at, std::min(at + length, count));
}

}  // namespace skiptile::cpu
