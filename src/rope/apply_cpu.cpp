// Merges a token's angles once, then rotates its heads while it prefetches the next token's.
#include "cpu/threads.h"
#include "rope/cpu_rotation.h"

namespace skiptile::rope {
namespace {

// Half pairing in bf16 goes by even and odd lanes, which takes no shuffle.
template <DType kType, bool kAdjacent>
constexpr bool kSplits = kType == DType::kBFloat16 && !kAdjacent;

template <DType kType, bool kAdjacent>
constexpr int kStep = kSplits<kType, kAdjacent> ? 2 * kLanes : kLanes;

// Rotates the heads that start at `first`, and prefetches those that start at `next_first`.
template <DType kType, bool kAdjacent>
void rotate_heads(const Heads& heads, int64_t first, int64_t next_first, int frequencies, int whole,
                  const Angles& angles) {
  constexpr int kPerStep = kStep<kType, kAdjacent>;
  auto* data = static_cast<Stored<kType>*>(heads.data);
  const int64_t count = heads.count;
  const int64_t head_stride = heads.head_stride;
  // With gaps between the rotated channels, prefetching from the last head down measures faster.
  const bool backwards = head_stride != int64_t{2} * frequencies;
  for (int64_t at = 0; at < count; ++at) {
    Stored<kType>* head = data + (first + at * head_stride);
    const Stored<kType>* next =
        data + (next_first + (backwards ? count - 1 - at : at) * head_stride);
    cpu::prefetch</*kToWrite=*/true>(next, sizeof(Stored<kType>) * 2 * whole);
    for (int64_t j = 0; j < whole; j += kPerStep) {
      rotate_step<kType, kAdjacent, kPerStep>(head, frequencies, j, angles);
    }
  }
  for (int64_t at = 0; whole < frequencies && at < count; ++at) {
    rotate_rest<kType, kAdjacent>(data + (first + at * head_stride), heads.channel_stride, whole,
                                  frequencies, angles);
  }
}

template <DType kType, bool kAdjacent>
void rotate_tokens(const ApplyParams& params, int begin, int end) {
  const int frequencies = params.frequencies;
  const bool dense = params.q.channel_stride == 1 && params.k.channel_stride == 1;
  const int whole = dense ? frequencies - frequencies % kStep<kType, kAdjacent> : 0;
  Angles angles(params, kSplits<kType, kAdjacent> ? whole : 0);
  auto next = params.tokens.divide(begin);
  angles.announce(next.quotient, next.remainder);
  for (int index = begin; index < end; ++index) {
    const auto [batch, token] = next;
    next = params.tokens.divide(lesser(index + 1, end - 1));
    angles.load();
    angles.announce(next.quotient, next.remainder);
    for (const Heads* heads : {&params.q, &params.k}) {
      rotate_heads<kType, kAdjacent>(*heads, heads->offset(batch, token, 0),
                                     heads->offset(next.quotient, next.remainder, 0), frequencies,
                                     whole, angles);
    }
  }
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const ApplyParams& params) {
  const int64_t cost = int64_t{8} * params.frequencies * (params.q.count + params.k.count);
  cpu::parallel_for(params.all_tokens, cost, [&](int64_t begin, int64_t end) {
    with_float_type(params.dtype, [&](auto type) {
      with_bool(params.adjacent, [&](auto adjacent) {
        rotate_tokens<type, adjacent>(params, static_cast<int>(begin), static_cast<int>(end));
      });
    });
  });
}

}  // namespace skiptile::rope
