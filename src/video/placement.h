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
};

// Places or restores up to kMaxMoves tensors of one shape and dtype, in one launch.
void move_tokens(const Checker& check, Direction direction, std::span<const Argument> inputs,
                 std::span<const Argument> outputs, const Layout& layout, Argument head_kinds);

void run_cuda(const Context& context, const PlacementParams& params);
template <Isa>
void run_cpu(const PlacementParams& params);

}  // namespace skiptile::video
