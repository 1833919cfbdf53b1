#pragma once

#include <stdexcept>
#include <string>

namespace skiptile {

// What every function of the library throws.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    kValue,    // a wrong shape, device or value; an overlap; a stated limit
    kType,     // a wrong dtype
    kRuntime,  // no usable GPU, or a CUDA call failed
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace skiptile
