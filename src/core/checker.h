// Argument checks. Each message names the operation, the argument, what came and what is needed.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/fault.h"
#include "skiptile/context.h"
#include "skiptile/error.h"

namespace skiptile {

using DTypes = std::span<const DType>;
inline constexpr DType kFloatTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
inline constexpr DType kHalfTypes[] = {DType::kFloat16, DType::kBFloat16};
inline constexpr DType kIndexTypes[] = {DType::kInt32, DType::kInt64};
inline constexpr DType kFloat32Only[] = {DType::kFloat32};
inline constexpr DType kBoolOnly[] = {DType::kBool};

std::string to_text(DType dtype);
std::string to_text(Device device);
std::string to_text(std::span<const int64_t> shape);
inline std::string to_text(std::string_view text) { return std::string(text); }
inline std::string to_text(int64_t number) { return std::to_string(number); }

// The shortest text that reads back as the number.
std::string real_text(double number);

inline std::span<const int64_t> shape_of(const Tensor& tensor) {
  return {tensor.shape.data(), static_cast<size_t>(tensor.rank)};
}

// A tensor and the name that messages give it. An absent optional passes every check.
struct Argument {
  const char* name;
  const Tensor* tensor;

  Argument(const char* name, const Tensor& tensor) : name(name), tensor(&tensor) {}
  Argument(const char* name, const std::optional<Tensor>& tensor)
      : name(name), tensor(tensor ? &*tensor : nullptr) {}
};

class Checker {
 public:
  Checker(const char* operation, const Context& context)
      : operation_(operation), context_(context) {}

  const char* operation() const { return operation_; }
  const Context& context() const { return context_; }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    raise(Error::Kind::kValue, (to_text(parts) + ...));
  }

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    if (!holds) fail(parts...);
  }

  // A well-formed view on the context's device, with rank from low to high. Call this first.
  void tensor(Argument argument, int low_rank, int high_rank) const;
  void tensor(Argument argument, int rank) const { tensor(argument, rank, rank); }
  // A well-formed view of exactly this shape.
  void shaped(Argument argument, std::span<const int64_t> shape) const;
  void shaped(Argument argument, std::initializer_list<int64_t> shape) const {
    shaped(argument, std::span(shape.begin(), shape.size()));
  }

  void dtype(Argument argument, DTypes allowed) const;
  void same_dtype(Argument argument, Argument model) const;
  void in_range(const char* name, int64_t value, int64_t low, int64_t high = kMaxInt32) const;

  // No output shares an element with itself, another output or an input.
  void disjoint(std::span<const Argument> outputs, std::span<const Argument> inputs) const;
  void disjoint(std::initializer_list<Argument> outputs,
                std::initializer_list<Argument> inputs) const {
    disjoint(std::span(outputs.begin(), outputs.size()), std::span(inputs.begin(), inputs.size()));
  }

  // The first `bytes` of a workspace, as a tensor for disjoint().
  Tensor workspace(Workspace workspace, size_t bytes) const;

  FaultSite fault(const char* format) const { return {context_, operation_, format}; }

 private:
  [[noreturn]] void raise(Error::Kind kind, const std::string& message) const;

  const char* operation_;
  const Context& context_;
};

}  // namespace skiptile
