#pragma once

#include <span>

#include "core/elements.h"
#include "core/isa.h"
#include "core/rows.h"
#include "video/token_order.h"

namespace skiptile::video {

inline constexpr int kMaxMoves = 3;  // q, k and v

inline constexpr DType kHeadKindTypes[] = {DType::kInt32, DType::kInt64, DType::kBool, DType::kInt8,
                                           DType::kUInt8};

enum class Direction { kPlace, kRestore };

struct PlacementParams {
  struct Move {
    WordRows from;  // [batch, tokens, heads]
    WordRows to;
  };

  Move moves[kMaxMoves];
  int move_count;
  RowShape row;
  int batch;
  int tokens;
  int heads;
  bool heads_adjacent;  // in the output, a token's heads lie closer together than a head's tokens
  Direction direction;
  TokenOrder order;
  IndexView head_kinds;
  int kinds_per_head;  // a kv head moves if any query head of its group is temporal
  bool temporal_only;  // spatial heads are left out of the output

  SKIPTILE_HD bool is_temporal(int batch, int head) const {
    for (int member = 0; member < kinds_per_head; ++member) {
      if (head_kinds(batch, head * kinds_per_head + member) != 0) return true;
    }
    return false;
  }
};

// Places the heads of k and v that a temporal query head reads. The arguments have been checked.
void place_temporal_heads(const Context& context, const Tensor& k, const Tensor& v,
                          const Layout& layout, const Tensor& head_kinds, const Tensor& placed_k,
                          const Tensor& placed_v);

// Places or restores up to kMaxMoves tensors of one shape and dtype, in one launch.
void move_tokens(const Checker& check, Direction direction, std::span<const Argument> inputs,
                 std::span<const Argument> outputs, const Layout& layout, Argument head_kinds);

void run_cuda(const Context& context, const PlacementParams& params);
template <Isa>
void run_cpu(const PlacementParams& params);

}  // namespace skiptile::video
