// The layouts of a packed weight. Both are grids of equal chunks, padded with zeros, in which the
// chunks of one band of rows follow each other. Offsets count bytes from the start of a chunk.
// A run is 16 columns, whose nibbles are half a word of meta.
#pragma once

#include "core/isa.h"
#include "skiptile/sparse24.h"
#include "sparse24/matrix.h"

namespace skiptile::sparse24 {

// A chunk is two steps, and a step is one tensor-core instruction's worth: 64 bytes of a row of x.
// Values lie as the 8 x 16-byte matrices of ldmatrix and wgmma, and nibbles as lanes need them.
struct GpuLayout {
  static constexpr int kRows = 64;
  static constexpr int kSteps = 2;
  static constexpr int kStepValueBytes = kRows * 32;

  int element_bytes;

  SKIPTILE_HD constexpr int columns() const { return 128 / element_bytes; }
  SKIPTILE_HD constexpr int step_meta_bytes() const { return kRows * columns() / kSteps / 8; }
  SKIPTILE_HD constexpr int bytes() const { return kSteps * (kStepValueBytes + step_meta_bytes()); }

  // `byte` counts along the row's 64 bytes of values.
  SKIPTILE_HD static constexpr int value_byte(int row, int byte) {
    return byte / 32 * kStepValueBytes + row / 8 * 256 + byte / 16 % 2 * 128 + row % 8 * 16 +
           byte % 16;
  }
  SKIPTILE_HD constexpr int pair(int row, int group) const {
    return value_byte(row, 2 * group * element_bytes);
  }

  // The word that a lane gives for its warp's 16 rows. With 16-bit types, half the lanes are idle.
  SKIPTILE_HD constexpr int lane_word(int step, int warp, int lane) const {
    const int word = element_bytes == 1 ? 32 * warp + lane : 16 * warp + lane / 4 * 2 + lane % 2;
    return kSteps * kStepValueBytes + step * step_meta_bytes() + 4 * word;
  }
  SKIPTILE_HD constexpr int nibbles(int row, int run) const {
    const int quad = row % 8 * 4;
    const int lower = row / 8 % 2;
    return element_bytes == 1
               ? lane_word(run / 4, row / 16, quad + run / 2 % 2 * 2 + lower) + run % 2 * 2
               : lane_word(run / 2, row / 16, quad + run % 2) + 2 * lower;
  }
};

// Rows run across a vector's lanes: a word of meta for each, then each group's pairs.
struct CpuLayout {
  static constexpr int kRows = 16;
  static constexpr int kGroups = 8;

  int element_bytes;

  SKIPTILE_HD constexpr int columns() const { return 4 * kGroups; }
  SKIPTILE_HD constexpr int bytes() const { return pair(0, kGroups); }
  SKIPTILE_HD constexpr int pair(int row, int group) const {
    return 4 * kRows + 2 * (group * kRows + row) * element_bytes;
  }
  SKIPTILE_HD constexpr int nibbles(int row, int run) const { return 4 * row + 2 * run; }
};

struct PackedMatrix {
  std::byte* data = nullptr;
  DType dtype = DType::kBFloat16;
  int rows = 0;
  int columns = 0;
  int bands = 0;
  int chunks = 0;  // in a band; at least one
  int chunk_bytes = 0;

  PackedMatrix() = default;
  // Checks the weight.
  PackedMatrix(const Checker& check, const PackedWeight& weight);

  SKIPTILE_HD std::byte* chunk(int band, int index) const {
    return data + (int64_t{band} * chunks + index) * chunk_bytes;
  }
};

struct PackParams {
  bool unpacking;
  int element_bytes;
  PackedMatrix packed;
  Matrix values;
  Meta meta;

  // Moves the 32 columns of one word of meta, which may be padding. Returns the word.
  template <class Bits, class Layout>
  SKIPTILE_HD uint32_t move(int row, int word) const {
    const Layout layout{sizeof(Bits)};
    const int chunk_words = layout.columns() / 32;
    std::byte* chunk = packed.chunk(row / Layout::kRows, word / chunk_words);
    const int own_row = row % Layout::kRows;
    const int own_word = word % chunk_words;
    const int groups = row < packed.rows ? clamped(packed.columns / 4 - 8 * word, 0, 8) : 0;
    for (int kept = 0; kept < 16; ++kept) {
      Bits& inside =
          reinterpret_cast<Bits*>(chunk + layout.pair(own_row, 8 * own_word + kept / 2))[kept % 2];
      if (!unpacking) {
        inside = kept < 2 * groups ? *values.at<Bits>(0, row, 16 * word + kept) : 0;
      } else if (kept < 2 * groups) {
        *values.at<Bits>(0, row, 16 * word + kept) = inside;
      }
    }
    auto& low = *reinterpret_cast<uint16_t*>(chunk + layout.nibbles(own_row, 2 * own_word));
    auto& high = *reinterpret_cast<uint16_t*>(chunk + layout.nibbles(own_row, 2 * own_word + 1));
    uint32_t nibbles = kUnusedNibble * 0x11111111U;
    if (groups > 0) {
      uint32_t& portable = *meta.words.at<uint32_t>(0, row, word);
      if (unpacking) portable = low | uint32_t{high} << 16;
      nibbles ^= (nibbles ^ portable) & ~0U >> (32 - 4 * groups);
    }
    if (!unpacking) {
      low = static_cast<uint16_t>(nibbles);
      high = static_cast<uint16_t>(nibbles >> 16);
    }
    return nibbles;
  }
};

void run_cuda(const Context& context, const PackParams& params);
template <Isa>
void run_cpu(const PackParams& params);

}  // namespace skiptile::sparse24
