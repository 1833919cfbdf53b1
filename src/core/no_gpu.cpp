#include "core/gpu.h"
#include "skiptile/error.h"

namespace skiptile {
namespace {

[[noreturn]] void refuse() {
  throw Error(Error::Kind::kRuntime,
              "skiptile was built without CUDA; to use a GPU, put nvcc on PATH and rebuild it "
              "(pip install --force-reinstall --no-cache-dir --no-deps <source>)");
}

}  // namespace

void check(const Context& context) {
  if (context.device.is_cuda()) refuse();
}

namespace gpu {

std::string build_description() { return ""; }
int device_count() { refuse(); }
std::string device_name(int /*index*/) { refuse(); }
int compute_capability(int /*index*/) { refuse(); }
int compiled_capability(int /*index*/) { refuse(); }
DeviceGuard::DeviceGuard(Device /*device*/) { refuse(); }
DeviceGuard::~DeviceGuard() = default;
bool is_capturing(const Context& /*context*/) { refuse(); }
void synchronize(Device /*device*/) { refuse(); }
FaultBuffer* shared_fault_buffer(Device /*device*/) { refuse(); }
std::vector<int64_t> read_indices(const Context& /*context*/, const Tensor& /*indices*/) {
  refuse();
}

}  // namespace gpu
}  // namespace skiptile
