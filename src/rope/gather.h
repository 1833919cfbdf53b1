#pragma once

#include "core/elements.h"
#include "core/fault.h"
#include "core/isa.h"
#include "core/rows.h"

namespace skiptile::rope {

struct GatherParams {
  bool prefill;
  WordRows cache;
  WordRows out;
  RowShape row;
  int64_t cache_rows;
  int64_t out_rows;
  IndexView lengths;
  int64_t sequences;
  FaultSite bad_length;
  FaultSite bad_total;

  SKIPTILE_HD bool fits(int64_t length) const { return length >= 0 && length <= cache_rows; }

  SKIPTILE_HD void check_length(int64_t sequence, int64_t length) const {
    if (!fits(length)) bad_length.report(sequence, length, cache_rows);
  }
};

void run_cuda(const Context& context, const GatherParams& params);
template <Isa>
void run_cpu(const GatherParams& params);

}  // namespace skiptile::rope
