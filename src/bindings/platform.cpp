#include "bindings/ffi.h"
#include "core/gpu.h"
#include "core/isa.h"
#include "cpu/threads.h"
#include "skiptile/version.h"

namespace skiptile {
namespace {

std::string version_text() { return version(); }
std::string gpu_name(int64_t index) { return gpu::device_name(static_cast<int>(index)); }
int64_t gpu_capability(int64_t index) { return gpu::compute_capability(static_cast<int>(index)); }
int64_t gpu_code(int64_t index) { return gpu::compiled_capability(static_cast<int>(index)); }
std::string cpu_isa() { return name_of(active_isa()); }

std::string cpu_isas() {
  std::string names;
  for (const Isa isa : kAllIsas) {
    if (isa <= best_isa()) names.append(name_of(isa)).append(" ");
  }
  return names;
}

}  // namespace

SKIPTILE_EXPORT(version, version_text)
SKIPTILE_EXPORT(check_faults, ffi::check_faults)
SKIPTILE_EXPORT(cuda_build, gpu::build_description)
SKIPTILE_EXPORT(gpu_count, gpu::device_count)
SKIPTILE_EXPORT(gpu_name, gpu_name)
SKIPTILE_EXPORT(gpu_capability, gpu_capability)
SKIPTILE_EXPORT(gpu_code, gpu_code)
SKIPTILE_EXPORT(cpu_isa, cpu_isa)
SKIPTILE_EXPORT(cpu_isas, cpu_isas)
SKIPTILE_EXPORT(cpu_threads, cpu::thread_count)

}  // namespace skiptile
