// Shows tests what a call chose, so that they can hand it to the reference.
#pragma once

#include "core/elements.h"
#include "skiptile/adaptive.h"

namespace skiptile::adaptive {

// An entry that runs exactly leaves its part as it is, and a causal one its orders.
struct Choice {
  Tensor query_order;  // int32 [batch, heads, queries]
  Tensor key_order;    // int32 [batch, kv heads, keys]; the real keys come first
  Tensor taken;        // bool [batch, heads, tiles, blocks]
};

// Of a choice's first batch entry.
class ChoiceView {
 public:
  explicit ChoiceView(const Choice& choice)
      : queries_(choice.query_order), keys_(choice.key_order), taken_(choice.taken) {}

  SKIPTILE_HD int32_t& query(int head, int row) const { return at<int32_t>(queries_, head, row); }
  SKIPTILE_HD int32_t& key(int head, int row) const { return at<int32_t>(keys_, head, row); }
  SKIPTILE_HD bool& takes(int head, int tile, int block) const {
    return at<bool>(taken_, head, tile, block);
  }

 private:
  template <class T>
  SKIPTILE_HD static T& at(const IndexView& view, int head, int row, int column = 0) {
    return *reinterpret_cast<T*>(const_cast<char*>(view.address(0, head, row, column)));
  }

  IndexView queries_;
  IndexView keys_;
  IndexView taken_;
};

void attend_and_show(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                     const Tensor& out, Workspace workspace, const Options& options,
                     const std::optional<Choice>& choice);

}  // namespace skiptile::adaptive
