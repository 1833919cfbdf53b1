// The three branches of Native Sparse Attention, once the blocks are chosen.
#pragma once

#include "topk/attend/attend.h"

namespace skiptile::topk {

struct NsaParams : AttendParams {
  Heads k_compressed;
  Heads v_compressed;
  Heads k_window;
  Heads v_window;
};

template <Isa>
void run_cpu(const NsaParams& params);

}  // namespace skiptile::topk
