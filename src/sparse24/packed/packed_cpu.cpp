#include "cpu/simd.h"
#include "cpu/threads.h"
#include "sparse24/format/format.h"
#include "sparse24/packed/packed.h"

namespace skiptile::sparse24 {

template <>
void run_cpu<cpu::kIsa>(const PackParams& params) {
  const PackedMatrix& packed = params.packed;
  with_bits(params.element_bytes, [&]<class Bits>(Bits) {
    const int64_t cost = int64_t{packed.chunks} * packed.chunk_bytes;
    cpu::parallel_for(packed.bands, cost, [&](int64_t begin, int64_t end) {
      for (auto row = static_cast<int>(begin * CpuLayout::kRows); row < end * CpuLayout::kRows;
           ++row) {
        for (int word = 0; word < packed.chunks; ++word) params.move<Bits, CpuLayout>(row, word);
      }
    });
  });
}

}  // namespace skiptile::sparse24
