#pragma once

namespace skiptile {

// What attention multiplies in. Inputs and outputs keep their dtype. See docs/precision.md.
enum class Precision {
  kDefault,  // the inputs' own
  kInt8,     // q times k in int8, and the probabilities times v in 8 bits
};

}  // namespace skiptile
