// Exports C++ functions through TVM-FFI's C ABI. A function's first parameter may be a Context; it
// is then made from the device of the first tensor and the caller's current stream.
#pragma once

#include <tvm/ffi/c_api.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "cpu/interrupt.h"
#include "skiptile/context.h"
#include "skiptile/error.h"
#include "skiptile/precision.h"

namespace skiptile::ffi {

using Integers = std::span<const int64_t>;

template <class T>
T from_any(const TVMFFIAny& value);
template <>
Tensor from_any(const TVMFFIAny& value);
template <>
int64_t from_any(const TVMFFIAny& value);
template <>
double from_any(const TVMFFIAny& value);
template <>
float from_any(const TVMFFIAny& value);
template <>
bool from_any(const TVMFFIAny& value);
template <>
std::string_view from_any(const TVMFFIAny& value);
template <>
Precision from_any(const TVMFFIAny& value);
template <>
Integers from_any(const TVMFFIAny& value);

void to_any(int64_t value, TVMFFIAny* result);
inline void to_any(int value, TVMFFIAny* result) { to_any(int64_t{value}, result); }
void to_any(double value, TVMFFIAny* result);
void to_any(const std::string& value, TVMFFIAny* result);

// Workspace for one call. On a GPU it comes from the caller's allocator, which orders its reuse by
// stream and knows about graph capture.
class Scratch {
 public:
  Scratch(const Context& context, size_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  Workspace workspace() const { return workspace_; }

 private:
  TVMFFIObjectHandle tensor_ = nullptr;
  Workspace workspace_;
};

Context context_for(Device device);
// With SKIPTILE_CHECK=1, raises what the call's kernels recorded.
void after_call(const Context& context);
// Raises the first fault on any device that a call has used.
void check_faults();
// Runs Python's signal handlers. True if one raised, as that of Ctrl-C does.
bool signal_was_raised();
// Hands the exception in flight to Python.
int raise_current_exception() noexcept;

template <class T>
struct Parameter {
  static T read(const TVMFFIAny& value) { return from_any<T>(value); }
};

template <class T>
struct Parameter<std::optional<T>> {
  static std::optional<T> read(const TVMFFIAny& value) {
    if (value.type_index == kTVMFFINone) return std::nullopt;
    return from_any<T>(value);
  }
};

template <class... Parameters>
auto read_arguments(std::span<const TVMFFIAny> arguments) {
  if (arguments.size() != sizeof...(Parameters)) {
    throw Error(Error::Kind::kType, "skiptile: the wrong number of arguments reached the library");
  }
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::make_tuple(Parameter<std::decay_t<Parameters>>::read(arguments[kIndex])...);
  }
  (std::index_sequence_for<Parameters...>{});
}

template <class Call>
void store_result(const Call& call, TVMFFIAny* result) {
  if constexpr (std::is_void_v<decltype(call())>) {
    call();
  } else {
    to_any(call(), result);
  }
}

template <class Result, class... Parameters>
void invoke(Result (*function)(Parameters...), std::span<const TVMFFIAny> arguments,
            TVMFFIAny* result) {
  store_result([&] { return std::apply(function, read_arguments<Parameters...>(arguments)); },
               result);
}

template <class Result, class... Parameters>
void invoke(Result (*function)(const Context&, Parameters...), std::span<const TVMFFIAny> arguments,
            TVMFFIAny* result) {
  const auto values = read_arguments<Parameters...>(arguments);
  const Context context = context_for(std::get<0>(values).device);
  std::optional<cpu::InterruptScope> interruptible;
  if (!context.device.is_cuda()) interruptible.emplace(signal_was_raised);
  const auto with_context = [&](const auto&... each) { return function(context, each...); };
  store_result([&] { return std::apply(with_context, values); }, result);
  after_call(context);
}

}  // namespace skiptile::ffi

#define SKIPTILE_EXPORT(name, function)                                                   \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* arguments,   \
                                                     int32_t count, TVMFFIAny* result) {  \
    try {                                                                                 \
      ::skiptile::ffi::invoke(function, {arguments, static_cast<size_t>(count)}, result); \
      return 0;                                                                           \
    } catch (...) {                                                                       \
      return ::skiptile::ffi::raise_current_exception();                                  \
    }                                                                                     \
  }
