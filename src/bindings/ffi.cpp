#include "bindings/ffi.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <atomic>
#include <cstdlib>

#include "core/gpu.h"

namespace skiptile::ffi {
namespace {

constexpr int kMaxDevices = 256;
std::array<std::atomic<bool>, kMaxDevices> device_was_used;

// TVM-FFI holds the error already.
struct AlreadyRaised : std::exception {};

// The Python side catches this and names the argument.
[[noreturn]] void wrong_type() {
  throw Error(Error::Kind::kType, "skiptile: an argument has the wrong type");
}

template <class Cell>
const Cell& cell_of(const TVMFFIAny& value) {
  return *reinterpret_cast<const Cell*>(value.v_obj + 1);
}

DType dtype_of(int64_t code, int64_t bits) {
  struct Known {
    int code;
    int bits;
    DType dtype;
  };
  static constexpr Known kKnown[] = {
      {kDLBfloat, 16, DType::kBFloat16}, {kDLFloat, 16, DType::kFloat16},
      {kDLFloat, 32, DType::kFloat32},   {kDLInt, 64, DType::kInt64},
      {kDLInt, 32, DType::kInt32},       {kDLFloat8_e4m3fn, 8, DType::kFloat8E4M3},
      {kDLInt, 8, DType::kInt8},         {kDLUInt, 8, DType::kUInt8},
      {kDLInt, 16, DType::kInt16},       {kDLUInt, 32, DType::kUInt32},
      {kDLFloat, 64, DType::kFloat64},   {kDLBool, 8, DType::kBool}};
  for (const Known& known : kKnown) {
    if (known.code == code && known.bits == bits) return known.dtype;
  }
  wrong_type();
}

// A tensor of too high a rank keeps its rank, so that the operation's check refuses it by name.
Tensor view_of(void* data, DType dtype, Device device, int rank, const int64_t* shape,
               const int64_t* strides) {
  Tensor tensor{data, dtype, device, rank};
  int64_t row_major = 1;
  for (int dim = rank - 1; dim >= 0 && rank <= Tensor::kMaxRank; --dim) {
    tensor.shape[dim] = shape[dim];
    tensor.strides[dim] = strides != nullptr ? strides[dim] : row_major;
    row_major *= shape[dim];
  }
  return tensor;
}

Device device_of(DLDevice device) {
  if (device.device_type == kDLCUDA) return Device::cuda(device.device_id);
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu();
  throw Error(Error::Kind::kValue, "skiptile: a tensor is on a device other than the CPU or CUDA");
}

}  // namespace

template <>
Tensor from_any(const TVMFFIAny& value) {
  if (value.type_index ==
      kTVMFFIShape) {  // a NumPy array: address, type code, bits, shape, strides
    const Integers words = from_any<Integers>(value);
    const int rank = static_cast<int>(words.size() - 3) / 2;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return view_of(reinterpret_cast<void*>(words[0]), dtype_of(words[1], words[2]), Device::cpu(),
                   rank, words.data() + 3, words.data() + 3 + rank);
  }
  if (value.type_index != kTVMFFITensor) wrong_type();
  const auto& tensor = cell_of<DLTensor>(value);
  if (tensor.dtype.lanes != 1) wrong_type();
  return view_of(static_cast<char*>(tensor.data) + tensor.byte_offset,
                 dtype_of(tensor.dtype.code, tensor.dtype.bits), device_of(tensor.device),
                 tensor.ndim, tensor.shape, tensor.strides);
}

template <>
int64_t from_any(const TVMFFIAny& value) {
  if (value.type_index != kTVMFFIInt && value.type_index != kTVMFFIBool) wrong_type();
  return value.v_int64;
}

template <>
double from_any(const TVMFFIAny& value) {
  if (value.type_index == kTVMFFIFloat) return value.v_float64;
  return static_cast<double>(from_any<int64_t>(value));
}

template <>
float from_any(const TVMFFIAny& value) {
  return static_cast<float>(from_any<double>(value));
}

template <>
bool from_any(const TVMFFIAny& value) {
  return from_any<int64_t>(value) != 0;
}

template <>
std::string_view from_any(const TVMFFIAny& value) {
  if (value.type_index == kTVMFFIRawStr) return value.v_c_str;
  if (value.type_index == kTVMFFISmallStr) return {value.v_bytes, value.small_str_len};
  if (value.type_index != kTVMFFIStr) wrong_type();
  const auto& text = cell_of<TVMFFIByteArray>(value);
  return {text.data, text.size};
}

template <>
Precision from_any(const TVMFFIAny& value) {
  return from_any<int64_t>(value) == 0 ? Precision::kDefault : Precision::kInt8;
}

template <>
Integers from_any(const TVMFFIAny& value) {
  if (value.type_index != kTVMFFIShape) wrong_type();
  const auto& shape = cell_of<TVMFFIShapeCell>(value);
  return {shape.data, shape.size};
}

void to_any(int64_t value, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = value;
}

void to_any(double value, TVMFFIAny* result) {
  result->type_index = kTVMFFIFloat;
  result->v_float64 = value;
}

void to_any(const std::string& value, TVMFFIAny* result) {
  const TVMFFIByteArray bytes{value.data(), value.size()};
  if (TVMFFIStringFromByteArray(&bytes, result) != 0) throw std::bad_alloc();
}

Scratch::Scratch(const Context& context, size_t bytes) : workspace_{nullptr, bytes} {
  if (bytes == 0) return;
  if (!context.device.is_cuda()) {
    workspace_.data = ::operator new(bytes);
    return;
  }
  auto size = static_cast<int64_t>(bytes);
  DLTensor wanted{nullptr, {kDLCUDA, context.device.index}, 1, {kDLUInt, 8, 1}, &size};
  if (TVMFFIEnvTensorAlloc(&wanted, &tensor_) != 0) throw AlreadyRaised();
  workspace_.data = TVMFFITensorGetDLTensorPtr(tensor_)->data;
}

Scratch::~Scratch() {
  if (tensor_ != nullptr) {
    TVMFFIObjectDecRef(tensor_);
  } else {
    ::operator delete(workspace_.data);
  }
}

Context context_for(Device device) {
  if (!device.is_cuda()) return {};
  FaultBuffer* faults = gpu::shared_fault_buffer(device);
  device_was_used.at(device.index).store(true, std::memory_order_relaxed);
  return {device, TVMFFIEnvGetStream(kDLCUDA, device.index), faults};
}

void after_call(const Context& context) {
  if (!context.device.is_cuda()) return;
  const char* wanted = std::getenv("SKIPTILE_CHECK");
  if (wanted != nullptr && std::string_view(wanted) == "1" && !gpu::is_capturing(context)) {
    check(context);
  }
}

void check_faults() {
  for (int index = 0; index < kMaxDevices; ++index) {
    if (!device_was_used[index]) continue;
    const Device device = Device::cuda(index);
    gpu::synchronize(device);
    check({device, nullptr, gpu::shared_fault_buffer(device)});
  }
}

bool signal_was_raised() { return TVMFFIEnvCheckSignals() != 0; }

int raise_current_exception() noexcept {
  try {
    throw;
  } catch (const AlreadyRaised&) {
    return -1;
  } catch (const cpu::Interrupted&) {
    TVMFFIErrorSetRaisedFromCStr("EnvErrorAlreadySet", "");  // Python holds the handler's exception
  } catch (const std::bad_alloc&) {
    TVMFFIErrorSetRaisedFromCStr("MemoryError", "skiptile: out of host memory");
  } catch (const Error& error) {
    const Error::Kind kind = error.kind();
    TVMFFIErrorSetRaisedFromCStr(kind == Error::Kind::kValue  ? "ValueError"
                                 : kind == Error::Kind::kType ? "TypeError"
                                                              : "RuntimeError",
                                 error.what());
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  }
  return -1;
}

}  // namespace skiptile::ffi
