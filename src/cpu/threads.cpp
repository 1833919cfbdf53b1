#include "cpu/threads.h"

#include <omp.h>

#include <algorithm>

#include "core/portable.h"

namespace skiptile::cpu {
namespace {

// Waking the pool costs about as much as moving this many bytes.
constexpr int64_t kGrainBytes = int64_t{64} * 1024;

}  // namespace

int thread_count() { return omp_get_max_threads(); }

void run_ranges(int64_t count, int64_t cost, bool uneven, RangeBody body, const void* closure) {
  if (count <= 0) return;
  const int64_t grain = ceil_div(kGrainBytes, std::max<int64_t>(cost, 1));
  const int64_t threads = std::min<int64_t>(thread_count(), count / grain);
  if (threads <= 1) return body(closure, 0, count);
  const int64_t length =
      uneven ? std::max(grain, count / (64 * threads)) : ceil_div(count, threads);
  // The team keeps its full size even for few ranges, because libgomp ends the threads it drops.
  if (uneven) {
#pragma omp parallel for schedule(dynamic)
    for (int64_t at = 0; at < count; at += length) body(closure, at, std::min(at + length, count));
    return;
  }
#pragma omp parallel for schedule(static, 1)
  for (int64_t at = 0; at < count; at += length) body(closure, at, std::min(at + length, count));
}

}  // namespace skiptile::cpu
