// Shows tests what a call chose, so that they can hand it to the reference.
#pragma once

#include "skiptile/adaptive.h"

namespace skiptile::adaptive {

// An entry that runs exactly leaves its part as it is.
struct Choice {
  Tensor query_order;  // int32 [batch, heads, queries]
  Tensor key_order;    // int32 [batch, kv heads, keys]; the real keys come first
  Tensor taken;        // bool [batch, heads, tiles, blocks]
};

void attend_and_show(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                     const Tensor& out, Workspace workspace, const Options& options,
                     const std::optional<Choice>& choice);

}  // namespace skiptile::adaptive
