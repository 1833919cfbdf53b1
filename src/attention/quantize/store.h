// k and v in 8 bits, as a call keeps them in its workspace. docs/precision.md has the recipe.
#pragma once

#include "attention/plan/masks.h"
#include "core/cutter.h"

namespace skiptile::attention {

// The keys of a block that one thread's accumulators hold share a scale.
inline constexpr int kKeyGroups = 4;
SKIPTILE_HD constexpr int group_of(int key) { return key % 8 / 2; }

// A weight's e4m3 code counts eighths of an octave down from the largest weight of its row's tile.
inline constexpr int kTopCode = 126;
inline constexpr int kOctaveCodes = 8;

SKIPTILE_HD float int8_scale(float largest) { return max_keeping_nan(largest / 127, FLT_MIN); }

// A matrix of bytes lies in cells of 8 rows by 16 bytes, which wgmma and ldmatrix read as they are.
inline constexpr int kCellBytes = 128;
SKIPTILE_HD constexpr int cell_offset(int row, int byte, int row_bytes) {
  return row / 8 * 8 * row_bytes + byte / 16 * kCellBytes + row % 8 * 16 + byte % 16;
}

inline constexpr int kZeroByte = 128;

struct alignas(32) BlockScales {
  float keys[kKeyGroups];
  float values;  // for int8
};

// A block is its keys, its values transposed, and its scales. Along a cell's row, elements stand in
// the order in which a thread holds them: 0, 1, 8, 9, then 2, 3, 10, 11, and so on.
struct BlockLayout {
  static constexpr int kOnes = 8;  // rows after e4m3 values, whose products are the weights' sum

  int columns = 0;      // of k and of v
  bool float8 = false;  // or the values are integers, plus kZeroByte

  SKIPTILE_HD constexpr int key_bytes() const { return kBlockKeys * columns; }
  SKIPTILE_HD constexpr int value_bytes() const {
    return kBlockKeys * (columns + (float8 ? kOnes : 0));
  }
  SKIPTILE_HD constexpr int scales_at() const { return key_bytes() + value_bytes(); }
  SKIPTILE_HD constexpr int bytes() const { return scales_at() + kCellBytes; }
};

// Of the real keys of one kv head of a sequence.
struct alignas(16) HeadChannels {
  float key_means[kMaxHeadDim];
  float value_scales[kMaxHeadDim];
};

struct ChannelSums {
  float keys[kMaxHeadDim];
  float values[kMaxHeadDim];  // the largest magnitude for e4m3, and for int8 their sum
  int count;
};

struct QuantisedKeys {
  HeadChannels* channels = nullptr;  // [sequences][kv heads]; null for a call in 16 bits
  int orders = 1;                    // 2 if there is a placed one

  // A GPU's.
  ChannelSums* parts = nullptr;  // [sequences][kv heads][part_count]
  int part_count = 0;
  uint8_t* blocks = nullptr;  // [batch][orders][kv heads][head_blocks]
  int head_blocks = 0;
  BlockLayout layout;

  // The CPU keeps the rounded numbers in fp32: [batch][orders][kv heads][keys][channels].
  float* rounded[2] = {};

  SKIPTILE_HD bool present() const { return channels != nullptr; }
  SKIPTILE_HD int64_t head_index(const Shape& shape, int batch, bool placed, int kv_head) const {
    return (int64_t{batch} * orders + (placed ? 1 : 0)) * shape.kv_heads + kv_head;
  }
  SKIPTILE_HD uint8_t* block(int64_t head, int index) const {
    return blocks + (head * head_blocks + index) * layout.bytes();
  }
};

// Each sequence begins a block, and is followed by one of zeros for a tile to hang over. So in a
// packed batch, each stands this many blocks further on than its keys would say.
inline constexpr int kSequenceBlocks = 2;

// `packed_sequences` is 0 for a batch that is not packed.
QuantisedKeys cut_quantised_keys(Cutter& cut, Device device, const Shape& shape,
                                 int packed_sequences = 0, int orders = 1);

}  // namespace skiptile::attention
