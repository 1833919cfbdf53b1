// The attention engine: for each tile of queries, an online softmax over a list of key tiles.
#pragma once

#include "attention/plan/masks.h"
#include "core/grid_transpose.h"
#include "core/isa.h"

namespace skiptile::attention {

// Of the workspace. It holds the counter from which Hopper's blocks draw their next tile.
inline constexpr size_t kEngineBytes = 16;

struct EngineParams : Inputs {
  Heads out;
  float* lse = nullptr;
  int64_t lse_strides[3] = {};
  Mask mask;
  // For work in the placed order: k and v have been moved, q and out are reached through `order`.
  Heads placed_k;
  Heads placed_v;
  GridTranspose order;
  int* next_work = nullptr;
  int* saw_nan = nullptr;  // if given, a GPU sets it when an output is not finite

  SKIPTILE_HD const Heads& keys(const Work& work) const { return work.placed ? placed_k : k; }
  SKIPTILE_HD const Heads& values(const Work& work) const { return work.placed ? placed_v : v; }

  // Where a row of a query tile stands in q and out, or -1 past the tile's end.
  SKIPTILE_HD int token_of(const Work& work, int row) const {
    if (row >= work.queries.size()) return -1;
    return work.placed ? order.original(work.queries.begin + row) : work.queries.begin + row;
  }

  SKIPTILE_HD void store_lse(const Work& work, int token, float log2_sum) const {
    if (lse == nullptr || token < 0) return;
    lse[work.batch * lse_strides[0] + work.head * lse_strides[1] + token * lse_strides[2]] =
        log2_sum * kLn2;
  }
};

void run_cuda(const Context& context, const EngineParams& params);
template <Isa>
void run_cpu(const EngineParams& params);

// Returns false, having done nothing, if the Hopper kernel cannot take these tensors.
bool try_hopper(const Context& context, const EngineParams& params);

}  // namespace skiptile::attention
