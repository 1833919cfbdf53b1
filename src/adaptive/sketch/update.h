#pragma once

#include "adaptive/sketch/layout.h"
#include "attention/plan/tiles.h"
#include "core/isa.h"

namespace skiptile::adaptive {

// update_sketch() for a cache whose page b is sequence b, after it has written k and v
// [batch, new tokens, kv_heads, channels] at `start`. If `start_tensor` is given, it holds that.
// Fills `lengths` for decode().
void append(const Context& context, const PagedCache& cache, const Tensor& k, const Tensor& v,
            int64_t start, const std::optional<Tensor>& start_tensor, const Tensor& lengths);

struct NewTokens {
  attention::Heads from;
  attention::Heads to;
  int channels = 0;
};

struct UpdateParams {
  attention::Heads k;
  DType dtype;
  int kv_heads;
  int head_dim;
  SketchView sketch;
  Paging paging;  // when appending it has no table, and its lengths are written
  IndexView starts;
  FaultSite bad_start;
  int64_t start = 0;  // if there are no `starts`
  int new_count = 0;
  NewTokens appended[2];

  SKIPTILE_HD bool appends() const { return !paging.table.present(); }

  // The keys that are new. None, after reporting it, for a bad value.
  SKIPTILE_HD attention::Interval fresh_keys(int sequence) const {
    const int64_t first = starts.present() ? starts(sequence) : start;
    const int last = appends() ? paging.capacity - new_count : paging.length(sequence);
    if (first < 0 || first > last) {
      bad_start.report(sequence, first, last);
      return {};
    }
    return {static_cast<int>(first), appends() ? static_cast<int>(first) + new_count : last};
  }

  // Its page is -1, after reporting it, if that is out of range.
  SKIPTILE_HD Paging::Slot slot_of(int sequence, int run) const {
    if (appends()) return {sequence, run * kSketchKeys};
    const Paging::Slot slot = paging.slot(sequence, run * kSketchKeys);
    if (slot.page >= 0) return slot;
    const int column = paging.page_size.quotient(run * kSketchKeys);
    paging.bad_page.report(sequence, column, paging.table(sequence, column), paging.pages);
    return slot;
  }

  SKIPTILE_HD void store_length(int sequence, int length) const {
    void* at = const_cast<char*>(paging.lengths.address(sequence));
    if (paging.lengths.bytes == sizeof(int64_t)) {
      *static_cast<int64_t*>(at) = length;
    } else {
      *static_cast<int32_t*>(at) = length;
    }
  }
};

SKIPTILE_HD attention::Interval runs_touching(attention::Interval keys) {
  if (keys.size() == 0) return {};
  return {keys.begin / kSketchKeys, ceil_div(keys.end, kSketchKeys)};
}

void run_cuda(const Context& context, const UpdateParams& params);
template <Isa>
void run_cpu(const UpdateParams& params);

}  // namespace skiptile::adaptive
