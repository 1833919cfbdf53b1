#include "attention/forward/hopper/kernel.cuh"

namespace skiptile::attention {

template void launch_hopper_kernel<DType::kInt8, KeyFormat::kQuantised>(const Context&,
                                                                        const EngineParams&,
                                                                        const HopperPlan&, bool);

}  // namespace skiptile::attention
