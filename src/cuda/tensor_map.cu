#include <string>

#include "cuda/launch.cuh"
#include "cuda/tensor_map.cuh"
#include "skiptile/error.h"

namespace skiptile::gpu {
namespace {

// Found at run time, so that the library loads where there is no driver.
decltype(&cuTensorMapEncodeTiled) encoder() {
  static void* const entry = [] {
    void* found = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                                cudaEnableDefault));
    if (found == nullptr) throw_cuda_error(cudaErrorInsufficientDriver);
    return found;
  }();
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(entry);
}

}  // namespace

std::optional<CUtensorMap> make_tensor_map(const TiledTensor& tensor, int rows, int layers) {
  if (reinterpret_cast<uintptr_t>(tensor.data) % 16 != 0) return std::nullopt;
  cuuint64_t sizes[4];
  cuuint64_t strides[3];
  for (int dim = 0; dim < 4; ++dim) {
    if (tensor.sizes[dim] == 0) return std::nullopt;
    sizes[dim] = tensor.sizes[dim];
    if (dim == 0) continue;
    const int64_t bytes = 2 * (sizes[dim] == 1 ? tensor.sizes[0] : tensor.outer_strides[dim - 1]);
    if (bytes <= 0 || bytes % 16 != 0 || bytes >= int64_t{1} << 40) return std::nullopt;
    strides[dim - 1] = bytes;
  }
  const cuuint32_t box[] = {64, static_cast<cuuint32_t>(rows), static_cast<cuuint32_t>(layers), 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const auto encode = [&] {
    return encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, tensor.data, sizes, strides, box,
                     steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                     CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {  // a thread's first call; the runtime binds lazily
    int device = 0;
    check_cuda(cudaGetDevice(&device));
    check_cuda(cudaSetDevice(device));
    status = encode();
  }
  if (status != CUDA_SUCCESS) {
    throw Error(Error::Kind::kRuntime,
                "CUDA failed to encode a tensor map, with error " + std::to_string(status));
  }
  return map;
}

}  // namespace skiptile::gpu
