// The CPU's steps, in their order.
#pragma once

#include <cmath>
#include <span>

#include "adaptive/entry.h"
#include "cpu/convert.h"
#include "cpu/threads.h"

namespace skiptile::adaptive {
inline namespace SKIPTILE_ISA {

// Padding among the queries may hold anything, and must not steer the choice for the others.
using cpu::is_finite;

// regroup/
void find_features(const Entry& entry);
void sort_into_groups(const Entry& entry);
void place_and_summarise(const Entry& entry);

// sample/, in place of the steps so far and rank_blocks()
void rank_by_samples(const Entry& entry);

// route/
void rank_blocks(const Entry& entry);

// As dense as `density` allows.
Level level_for(const Entry& entry, double density);
// Near the rising densities that they hold, in one pass.
void find_levels(const Entry& entry, std::span<Level, kLevels> levels);
// 1 where no sparse call meets it.
double density_for_tolerance(const Entry& entry);

// attend/
void attend_tiles(const Entry& entry, Rank threshold);
ErrorSums measure_error(const Entry& entry);

inline void read_row(const Entry& entry, const Heads& tensor, int token, int head, int channels,
                     float* row) {
  cpu::read_floats(tensor.data, entry.dtype, tensor.offset(0, token, head), tensor.channel_stride,
                   channels, row);
}

// Calls body(first, second) for every pair below the two counts.
template <class Body>
void for_pairs(int firsts, int seconds, int64_t cost, const Body& body) {
  cpu::parallel_for_uneven(int64_t{firsts} * seconds, cost, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      body(static_cast<int>(index / seconds), static_cast<int>(index % seconds));
    }
  });
}

template <class Body>
void for_each(int count, int64_t cost, const Body& body) {
  for_pairs(1, count, cost, [&](int /*first*/, int item) { body(item); });
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::adaptive
