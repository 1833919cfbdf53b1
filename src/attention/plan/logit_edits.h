// What changes a logit between the product and the softmax: the soft cap and the mask tensor.
#pragma once

#include "attention/softmax/log_sum.h"
#include "core/elements.h"

namespace skiptile::attention {

// Broadcast to [sequences, heads, queries, keys].
struct ElementMask {
  // A mask by key has a KeyMarks byte for this many keys. Every tile's size is a multiple of it.
  static constexpr int kRunShift = 4;

  IndexView elements;
  DType dtype = DType::kBool;
  bool by_key = false;  // the same for every head and query

  SKIPTILE_HD bool present() const { return elements.present(); }

  // What it adds to the logit of a key of `row`; -inf hides the key.
  SKIPTILE_HD float bias(const char* row, int key) const {
    const char* element = row + key * elements.strides[3];
    if (dtype == DType::kBool) return *element != 0 ? 0.0F : -kInfinity;
    return load_float(element, dtype, 0);
  }
  SKIPTILE_HD float key_bias(int sequence, int key) const {
    return bias(elements.address(sequence), key);
  }
};

// For a float or a vector of them. The GPU's own tanh has 11 bits, which a cap of 50 would show.
template <class T, class Exp2, class Reciprocal>
SKIPTILE_HD T precise_tanh(T x, Exp2 exp2, Reciprocal reciprocal) {
  const T square = x * x;
  const T near_zero = x + x * square * (square * (2.0F / 15) - 1.0F / 3);
  const T far = 1.0F - 2.0F * reciprocal(exp2(x * (2 * kLog2E)) + 1.0F);
  return square < 1.0F / 64 ? near_zero : far;
}

struct LogitEdits {
  // If set, a product times `scale` is the logit, or with a cap the argument of its tanh, and the
  // softmax's own scale is 1. Dividing a mask by the scale instead would overflow its lowest value.
  bool scales = false;
  float scale = 1;
  float softcap = 0;
  ElementMask mask;

  // Whether a tile's logits need the mask's elements.
  SKIPTILE_HD bool masks(bool mixed_tile) const {
    return mask.by_key ? mixed_tile : mask.present();
  }

  template <class T, class Exp2, class Reciprocal>
  SKIPTILE_HD T capped(T product, Exp2 exp2, Reciprocal reciprocal) const {
    return precise_tanh(product * scale, exp2, reciprocal) * softcap;
  }
};

}  // namespace skiptile::attention
