#include "attention/softmax/merge.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace skiptile::attention {

template <>
void run_cpu<cpu::kIsa>(const MergeParams& params) {
  constexpr int64_t kItemBytes = 3 * sizeof(float) * MergeParams::kChannels;
  cpu::parallel_for(params.items, kItemBytes, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) params.merge(item);
  });
}

}  // namespace skiptile::attention
