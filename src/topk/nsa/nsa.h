// The three branches of Native Sparse Attention, once the blocks are chosen.
#pragma once

#include "topk/attend/attend.h"

namespace skiptile::topk {

struct NsaParams : AttendParams {
  enum Branch { kCompressed, kSelected, kWindow, kBranches };

  Heads k_compressed;
  Heads v_compressed;
  IndexView offsets;  // of each packed sequence in those two
  Heads k_window;
  Heads v_window;
  int window = 0;
  Heads gates;  // with a channel for each branch
  DType gates_dtype = DType::kFloat32;
};

template <Isa>
void run_cpu(const NsaParams& params);

}  // namespace skiptile::topk
