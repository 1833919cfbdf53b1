#include "core/checker.h"

#include <algorithm>
#include <charconv>

#include "core/overlap.h"

namespace skiptile {

std::string to_text(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "float8_e4m3fn",
                                    "float64", "int8",    "uint8",    "int16",
                                    "int32",   "uint32",  "int64",    "bool"};
  const auto index = static_cast<size_t>(dtype);
  return index < std::size(kNames) ? kNames[index] : "unknown";
}

std::string to_text(Device device) {
  return device.is_cuda() ? "cuda:" + std::to_string(device.index) : "cpu";
}

std::string to_text(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string real_text(double number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), number).ptr};
}

void Checker::raise(Error::Kind kind, const std::string& message) const {
  throw Error(kind, std::string(operation_) + ": " + message);
}

void Checker::tensor(Argument argument, int low_rank, int high_rank) const {
  if (argument.tensor == nullptr) return;
  const Tensor& view = *argument.tensor;
  const char* name = argument.name;
  require(0 <= view.rank && view.rank <= Tensor::kMaxRank, name, " has rank ", view.rank,
          ", but a view has at most ", Tensor::kMaxRank, " dimensions");
  require(view.device == context_.device, name, " is on device ", view.device,
          ", but the call runs on ", context_.device);
  if (view.rank < low_rank || view.rank > high_rank) {
    fail(name, " has shape ", shape_of(view), ", but must have ", low_rank,
         low_rank == high_rank ? "" : " or " + to_text(high_rank), " dimensions");
  }
  for (const int64_t size : shape_of(view)) {
    require(size >= 0, name, " has shape ", shape_of(view), ", but no size may be negative");
  }
  if (view.elements() == 0) return;
  require(view.data != nullptr, name, " has shape ", shape_of(view), ", but no data");
  require((reinterpret_cast<uintptr_t>(view.data) & (size_of(view.dtype) - 1)) == 0, name,
          " must be aligned to its elements of ", size_of(view.dtype), " bytes");
}

void Checker::shaped(Argument argument, std::span<const int64_t> shape) const {
  if (argument.tensor == nullptr) return;
  tensor(argument, 0, Tensor::kMaxRank);
  require(std::ranges::equal(shape_of(*argument.tensor), shape), argument.name, " has shape ",
          shape_of(*argument.tensor), ", but must be ", shape);
}

void Checker::dtype(Argument argument, DTypes allowed) const {
  if (argument.tensor == nullptr) return;
  if (std::ranges::find(allowed, argument.tensor->dtype) != allowed.end()) return;
  std::string message = argument.name + (" has dtype " + to_text(argument.tensor->dtype));
  for (size_t index = 0; index < allowed.size(); ++index) {
    message += index == 0 ? ", but must be " : index + 1 == allowed.size() ? " or " : ", ";
    message += to_text(allowed[index]);
  }
  raise(Error::Kind::kType, message);
}

void Checker::same_dtype(Argument argument, Argument model) const {
  if (argument.tensor == nullptr || argument.tensor->dtype == model.tensor->dtype) return;
  raise(Error::Kind::kType, argument.name + (" has dtype " + to_text(argument.tensor->dtype)) +
                                ", but must be " + to_text(model.tensor->dtype) + " like " +
                                model.name);
}

void Checker::in_range(const char* name, int64_t value, int64_t low, int64_t high) const {
  require(low <= value && value <= high, name, " is ", value, ", but must be from ", low, " to ",
          high);
}

Tensor Checker::workspace(Workspace workspace, size_t bytes) const {
  const auto needed = static_cast<int64_t>(bytes);
  require(workspace.bytes >= bytes, "workspace has ", static_cast<int64_t>(workspace.bytes),
          " bytes, but needs ", needed);
  require(bytes == 0 || (workspace.data && reinterpret_cast<uintptr_t>(workspace.data) % 16 == 0),
          "workspace must point to memory that is aligned to 16 bytes");
  return Tensor::contiguous(workspace.data, DType::kUInt8, {needed}, context_.device);
}

void Checker::disjoint(std::span<const Argument> outputs, std::span<const Argument> inputs) const {
  for (size_t index = 0; index < outputs.size(); ++index) {
    const Argument& output = outputs[index];
    if (output.tensor == nullptr) continue;
    require(!overlaps_itself(*output.tensor), output.name,
            " is written, but its elements overlap one another");
    for (const auto others : {outputs.subspan(index + 1), inputs}) {
      for (const Argument& other : others) {
        require(other.tensor == nullptr || !overlap(*output.tensor, *other.tensor), output.name,
                " is written, but overlaps ", other.name, "; they must share no element");
      }
    }
  }
}

}  // namespace skiptile
