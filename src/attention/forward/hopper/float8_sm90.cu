#include "attention/forward/hopper/kernel.cuh"

namespace skiptile::attention {

template void launch_hopper_kernel<DType::kFloat16, KeyFormat::kFloat8>(const Context&,
                                                                        const EngineParams&,
                                                                        const HopperPlan&, bool);

}  // namespace skiptile::attention
