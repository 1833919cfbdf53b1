// What runs before the engine's kernel, where a plan would otherwise read too much: it checks
// offsets and pages, numbers a ragged batch's tiles, and sums up a mask by key.
#pragma once

#include "attention/forward/forward.h"

namespace skiptile::attention {

// Each sequence has marks for its keys, and then enough for a tile to hang over them.
SKIPTILE_HD constexpr int key_mark_count(int keys) {
  return ceil_div(keys, 1 << ElementMask::kRunShift) + KeyMarks::kMostInTile;
}

// `index` counts (sequence, run of keys).
SKIPTILE_HD void write_key_mark(const EngineCall& call, int64_t index) {
  constexpr int kRun = 1 << ElementMask::kRunShift;
  const int count = key_mark_count(call.shape.keys);
  const auto sequence = static_cast<int>(index / count);
  const auto first = static_cast<int>(index % count) * kRun;
  int hidden = 0;
  int plain = 0;
  for (int at = 0; at < kRun; ++at) {
    const int key = first + at;
    const float bias = key < call.shape.keys ? call.edits.mask.key_bias(sequence, key) : -kInfinity;
    hidden += bias == -kInfinity ? 1 : 0;
    plain += bias == 0 ? 1 : 0;
  }
  call.key_marks[index] = hidden == kRun  ? KeyMarks::kHidden
                          : plain == kRun ? KeyMarks::kShown
                                          : KeyMarks::kMixed;
}

// Before its pages are checked. Bad offsets leave it no queries, and a bad length no keys.
SKIPTILE_HD Segment find_segment(const EngineCall& call, int index) {
  Segment segment{{0, call.shape.queries}, {}};
  if (call.mask.sequences.packed) {
    const Sequence found = call.sequences[index];
    const auto k_begin = static_cast<int>(found.k_begin);
    segment = {{found.q_begin, found.q_begin + found.q_length},
               {k_begin, k_begin + found.k_length}};
  }
  if (call.paging.lengths.present()) segment.keys = {0, call.paging.length(index)};
  return segment;
}

// Of the pages that some query reads, `step` callers check one each in turn.
SKIPTILE_HD bool pages_are_good(const EngineCall& call, int index, const Segment& segment,
                                int first, int step) {
  if (!call.paged() || segment.queries.size() == 0) return true;
  const Interval seen = call.mask.sequences.window_of(segment).seen_by(segment.queries.begin);
  return call.paging.pages_are_good(index, segment.keys.end,
                                    call.paging.page_size.quotient(seen.begin) + first, step);
}

SKIPTILE_HD int tile_count(const EngineCall& call, int index) {
  return ceil_div(call.sequences[index].q_length, call.schedule.tile.queries);
}

// Offsets that fall can make sequences overlap, and so have more tiles than there are works.
SKIPTILE_HD int bounded_tiles(const EngineCall& call, int64_t tiles) {
  const int packs = call.schedule.tile.heads.quotient(call.shape.heads);
  return static_cast<int>(lesser<int64_t>(tiles, call.schedule.works / packs));
}

SKIPTILE_HD bool is_outside_sequences(const EngineCall& call, int token) {
  return !call.sequences.around(token).holds(token);
}

// A token of a packed q is shared between `step` callers.
SKIPTILE_HD void clear_token(const EngineCall& call, int token, int first, int step) {
  const Heads& out = call.out;
  for (int head = 0; head < call.shape.heads; ++head) {
    for (int channel = first; channel < call.shape.value_dim; channel += step) {
      store_float(out.data, call.dtype, out.offset(0, token, head) + channel * out.channel_stride,
                  0);
    }
    if (first == 0) call.store_lse(0, {token, head}, -kInfinity);
  }
}

// Throws for a bad value, before it writes to an output.
void prepare_on_host(const EngineCall& call);

// Also zeroes the counter of jobs.
void launch_prepare(const Context& context, const EngineCall& call);

}  // namespace skiptile::attention
