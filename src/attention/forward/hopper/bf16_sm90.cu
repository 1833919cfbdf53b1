#include "attention/forward/hopper/kernel.cuh"

namespace skiptile::attention {

template void launch_hopper_kernel<DType::kBFloat16, KeyFormat::kOwn>(const Context&,
                                                                      const EngineParams&,
                                                                      const HopperPlan&, bool);

}  // namespace skiptile::attention
