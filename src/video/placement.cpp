#include "video/placement.h"

#include <algorithm>
#include <cstdlib>

#include "core/backend.h"

namespace skiptile::video {
namespace {

PlacementParams params_for(Direction direction, std::span<const Argument> inputs,
                           std::span<const Argument> outputs, const Layout& layout,
                           const Tensor& head_kinds) {
  int word_bytes = 16;
  for (const auto arguments : {inputs, outputs}) {
    for (const Argument& argument : arguments) {
      word_bytes = std::min(word_bytes, widest_word(*argument.tensor));
    }
  }
  PlacementParams params{};
  params.move_count = static_cast<int>(inputs.size());
  for (int move = 0; move < params.move_count; ++move) {
    params.moves[move] = {{*inputs[move].tensor, word_bytes}, {*outputs[move].tensor, word_bytes}};
  }
  const Tensor& out = *outputs[0].tensor;
  params.row = RowShape(out, word_bytes);
  params.batch = static_cast<int>(out.size(0));
  params.tokens = static_cast<int>(out.size(1));
  params.heads = static_cast<int>(out.size(2));
  params.heads_adjacent = std::abs(out.stride(2)) < std::abs(out.stride(1));
  params.direction = direction;
  params.order = TokenOrder(layout);
  params.head_kinds = IndexView(head_kinds);
  params.kinds_per_head = static_cast<int>(head_kinds.size(1) / out.size(2));
  return params;
}

void move_one(const Checker& check, Direction direction, const Tensor& x, const Layout& layout,
              const Tensor& head_kinds, const Tensor& out) {
  const Argument input("x", x);
  const Argument output("out", out);
  move_tokens(check, direction, {&input, 1}, {&output, 1}, layout, {"head_kinds", head_kinds});
}

}  // namespace

void move_tokens(const Checker& check, Direction direction, std::span<const Argument> inputs,
                 std::span<const Argument> outputs, const Layout& layout, Argument head_kinds) {
  check.tensor(inputs[0], 4);
  const Tensor& x = *inputs[0].tensor;
  check_layout(check, layout, inputs[0].name, x.size(1));
  check.in_range("batch times heads", x.size(0) * x.size(2), 0);
  for (const auto arguments : {inputs, outputs}) {
    for (const Argument& argument : arguments) {
      check.shaped(argument, shape_of(x));
      check.same_dtype(argument, inputs[0]);
    }
  }
  check.shaped(head_kinds, {x.size(0), x.size(2)});
  check.dtype(head_kinds, kHeadKindTypes);
  check.disjoint(outputs, inputs);
  check.disjoint(outputs, {&head_kinds, 1});
  if (x.elements() == 0) return;
  run(check.context(), params_for(direction, inputs, outputs, layout, *head_kinds.tensor));
}

void place_temporal_heads(const Context& context, const Tensor& k, const Tensor& v,
                          const Layout& layout, const Tensor& head_kinds, const Tensor& placed_k,
                          const Tensor& placed_v) {
  const Argument inputs[] = {{"k", k}, {"v", v}};
  const Argument outputs[] = {{"workspace", placed_k}, {"workspace", placed_v}};
  PlacementParams params = params_for(Direction::kPlace, inputs, outputs, layout, head_kinds);
  params.temporal_only = true;
  run(context, params);
}

void place(const Context& context, const Tensor& x, const Layout& layout, const Tensor& head_kinds,
           const Tensor& out) {
  move_one(Checker("video.place", context), Direction::kPlace, x, layout, head_kinds, out);
}

void restore(const Context& context, const Tensor& x, const Layout& layout,
             const Tensor& head_kinds, const Tensor& out) {
  move_one(Checker("video.restore", context), Direction::kRestore, x, layout, head_kinds, out);
}

}  // namespace skiptile::video
