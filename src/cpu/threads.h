// Loops on OpenMP's pool, which PyTorch shares.
#pragma once

#include <cstdint>

namespace skiptile::cpu {

int thread_count();

using RangeBody = void (*)(const void* closure, int64_t begin, int64_t end);
void run_ranges(int64_t count, int64_t cost, bool uneven, RangeBody body, const void* closure);

template <class Body>
void call_range_body(const void* closure, int64_t begin, int64_t end) {
  (*static_cast<const Body*>(closure))(begin, end);
}

// Calls body(begin, end) on ranges that cover [0, count), one for each thread. `cost` is about the
// bytes that one item moves; small loops stay on the calling thread. The body must not throw.
template <class Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  run_ranges(count, cost, false, call_range_body<Body>, &body);
}

// The same for items of unequal cost: threads take short ranges in turn. Between two ranges the
// loop can be interrupted.
template <class Body>
void parallel_for_uneven(int64_t count, int64_t cost, const Body& body) {
  run_ranges(count, cost, true, call_range_body<Body>, &body);
}

// The least result of body(begin, end) over the ranges, or `none` where there are none.
template <class Body>
int64_t parallel_min(int64_t count, int64_t cost, int64_t none, const Body& body) {
  int64_t least = none;
  parallel_for(count, cost, [&](int64_t begin, int64_t end) {
    const int64_t found = body(begin, end);
#pragma omp critical(skiptile_parallel_min)
    least = found < least ? found : least;
  });
  return least;
}

}  // namespace skiptile::cpu
