#pragma once

#include "attention/quantize/rows.cuh"
#include "cuda/ptx/tma.cuh"

namespace skiptile::attention::hopper {

// Quantised blocks in a stage of the ring of K, and of V.
template <int kKeys, int kColumns>
struct QuantisedKeyTile {
  static constexpr BlockLayout kLayout{kColumns, true};
  static constexpr int kLoadedBytes =
      kKeys / kBlockKeys * (kLayout.key_bytes() + sizeof(BlockScales));

  CellTile<kBlockKeys, kColumns> boxes[kKeys / kBlockKeys];
  BlockScales scales[kKeys / kBlockKeys];

  __device__ __forceinline__ void load(int box, const uint8_t* block, ptx::Barrier& arrived) {
    constexpr int kScalesAt = kLayout.scales_at();
    ptx::load_run(ptx::shared_address(boxes + box), block, sizeof(boxes[0]), arrived);
    ptx::load_run(ptx::shared_address(scales + box), block + kScalesAt, sizeof(BlockScales),
                  arrived);
  }
};

template <int kKeys, int kColumns>
struct QuantisedValueTile {
  static constexpr int kLoadedBytes = kKeys * (kColumns + BlockLayout::kOnes);

  CellTile<kColumns + BlockLayout::kOnes, kBlockKeys> boxes[kKeys / kBlockKeys];

  __device__ __forceinline__ void load(int box, const uint8_t* block, ptx::Barrier& arrived) {
    constexpr int kValuesAt = BlockLayout{kColumns, true}.key_bytes();
    ptx::load_run(ptx::shared_address(boxes + box), block + kValuesAt, sizeof(boxes[0]), arrived);
  }
};

}  // namespace skiptile::attention::hopper
