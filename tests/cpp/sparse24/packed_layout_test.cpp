// The layouts of a packed weight, run on the host.
#include <algorithm>

#include "sparse24/packed/packed.h"
#include "support.h"

namespace skiptile::test {
namespace {

using sparse24::CpuLayout;
using sparse24::GpuLayout;

constexpr uint32_t kNibbles[] = {0x4, 0x8, 0x9, 0xC, 0xD, 0xE};

template <class Layout>
void expect_each_byte_used_once(Layout layout) {
  std::vector<int> uses(layout.bytes());
  const auto use = [&](int first, int count) {
    EXPECT_EQ(first % count, 0);
    for (int byte = first; byte < first + count; ++byte) ++uses.at(byte);
  };
  for (int row = 0; row < Layout::kRows; ++row) {
    for (int group = 0; group < layout.columns() / 4; ++group) {
      use(layout.pair(row, group), 2 * layout.element_bytes);
    }
    for (int run = 0; run < layout.columns() / 16; ++run) use(layout.nibbles(row, run), 2);
  }
  EXPECT_EQ(std::count(uses.begin(), uses.end(), 1), layout.bytes());
  EXPECT_EQ(layout.bytes() % 16, 0) << "each chunk starts aligned";
}

TEST(PackedLayouts, UseEachByteOfAChunkOnce) {
  for (const int bytes : {1, 2}) expect_each_byte_used_once(GpuLayout{bytes});
  for (const int bytes : {1, 2, 4}) expect_each_byte_used_once(CpuLayout{bytes});
}

TEST(PackedLayouts, PutTheCpusRowsInNeighbouringLanes) {
  for (const int bytes : {1, 2, 4}) {
    const CpuLayout layout{bytes};
    for (int row = 0; row < CpuLayout::kRows; ++row) {
      EXPECT_EQ(layout.nibbles(row, 0), layout.nibbles(0, 0) + 4 * row);
      EXPECT_EQ(layout.nibbles(row, 1), layout.nibbles(row, 0) + 2);
      for (int group = 0; group < CpuLayout::kGroups; ++group) {
        EXPECT_EQ(layout.pair(row, group), layout.pair(0, group) + 2 * bytes * row);
      }
    }
  }
}

template <class Body>
void for_each_lane(const Body& body) {
  for (int step = 0; step < GpuLayout::kSteps; ++step) {
    for (int warp = 0; warp < 4; ++warp) {
      for (int lane = 0; lane < 32; ++lane) body(step, warp, lane);
    }
  }
}

// ldmatrix fills register r of lane l with word l % 4 of the row that lane 8 r + l / 4 points to.
TEST(PackedLayouts, GiveEachRegisterTheValuesThatTensorCoresExpect) {
  for (const int bytes : {1, 2}) {
    const GpuLayout layout{bytes};
    for_each_lane([&](int step, int warp, int lane) {
      for (int reg = 0; reg < 4; ++reg) {
        const int pointer = 8 * reg + lane / 4;
        const int loaded = GpuLayout::value_byte(16 * warp + pointer % 16, pointer / 16 * 16) +
                           step * GpuLayout::kStepValueBytes + lane % 4 * 4;
        const int row = 16 * warp + lane / 4 + 8 * (reg % 2);
        const int column = (64 * step + 32 * (reg / 2) + 8 * (lane % 4)) / bytes;
        EXPECT_EQ(loaded, layout.pair(row, column / 4));
      }
    });
  }
}

TEST(PackedLayouts, MakeEachMatrixOfEightRowsOneRunOfAllTheBanks) {
  for (int row = 0; row < GpuLayout::kRows; ++row) {
    for (int byte = 0; byte < 64; ++byte) {
      const int corner = GpuLayout::value_byte(row / 8 * 8, byte / 16 * 16);
      EXPECT_EQ(corner % 128, 0);
      EXPECT_EQ(GpuLayout::value_byte(row, byte), corner + row % 8 * 16 + byte % 16);
    }
  }
}

TEST(PackedLayouts, GiveEachLaneTheNibblesOfTwoRowsFor16BitTypes) {
  constexpr GpuLayout kLayout{2};
  for_each_lane([&](int step, int warp, int lane) {
    const int row = 16 * warp + lane / 4;
    const int run = 2 * step + lane % 2;
    EXPECT_EQ(kLayout.nibbles(row, run), kLayout.lane_word(step, warp, lane));
    EXPECT_EQ(kLayout.nibbles(row + 8, run), kLayout.lane_word(step, warp, lane) + 2);
  });
}

TEST(PackedLayouts, GiveEachLaneTheNibblesOfOneRowForFp8) {
  constexpr GpuLayout kLayout{1};
  for_each_lane([&](int step, int warp, int lane) {
    const int row = 16 * warp + lane / 4 + 8 * (lane % 2);
    const int run = 4 * step + 2 * (lane % 4 / 2);
    EXPECT_EQ(kLayout.nibbles(row, run), kLayout.lane_word(step, warp, lane));
    EXPECT_EQ(kLayout.nibbles(row, run + 1), kLayout.lane_word(step, warp, lane) + 2);
  });
}

// What the GPU's threads do to pack or unpack. No check reads a value, so host memory can serve.
template <class Bits>
void move_as_on_gpu(bool unpacking, Tensor data, const Tensor& values, const Tensor& meta) {
  const Context context{Device::cuda()};
  const Checker check("test", context);
  data.device = context.device;
  const sparse24::PackedMatrix packed(check, {data, values.size(0), 2 * values.size(1)});
  const sparse24::PackParams params{
      unpacking, sizeof(Bits), packed, sparse24::Matrix(values), {check, meta}};
  const int words = packed.chunks * GpuLayout{sizeof(Bits)}.columns() / 32;
  for (int row = 0; row < packed.bands * GpuLayout::kRows; ++row) {
    for (int word = 0; word < words; ++word) {
      EXPECT_EQ(sparse24::bad_nibbles(params.move<Bits, GpuLayout>(row, word)), 0);
    }
  }
}

template <class Bits>
void expect_gpu_round_trip(DType dtype, int64_t rows, int64_t columns) {
  const Array values(dtype, {rows, columns / 2});
  const Array meta(DType::kUInt32, {rows, ceil_div(columns, 32)});
  fill_with_integers(values, 1, 8);
  fill(meta, [&](const Index& at) {
    uint32_t word = 0;
    for (int64_t group = 8 * at[1] + 7; group >= 8 * at[1]; --group) {
      word = word << 4 | (4 * group < columns ? kNibbles[random_integer(0, 5)] : 0xE);
    }
    return word;
  });
  const auto shape = sparse24::packed_shape(rows, columns, dtype, Device::cuda());
  const Array data(dtype, {shape.begin(), shape.end()});
  move_as_on_gpu<Bits>(false, data, values, meta);

  // The kernels multiply the padding too, so it must be zero.
  const Tensor kept = data.slice(2, 0, GpuLayout::kRows * GpuLayout{sizeof(Bits)}.columns() / 2);
  int64_t non_zeros = 0;
  for_each_index(kept, [&](const Index& at) { non_zeros += get(kept, at) != 0; });
  EXPECT_EQ(non_zeros, values.elements());

  const Array values_back(dtype, {rows, columns / 2});
  const Array meta_back(DType::kUInt32, {rows, meta.size(1)});
  move_as_on_gpu<Bits>(true, data, values_back, meta_back);
  EXPECT_EQ(values_back.bytes(), values.bytes());
  EXPECT_EQ(meta_back.bytes(), meta.bytes());
}

TEST(PackedLayouts, HoldEveryBitAndPadWithZerosOnAGpu) {
  for (const Index& size : {Index{1, 4}, Index{64, 128}, Index{65, 164}, Index{3, 0}}) {
    expect_gpu_round_trip<uint16_t>(DType::kBFloat16, size[0], size[1]);
    expect_gpu_round_trip<uint8_t>(DType::kFloat8E4M3, size[0], size[1]);
  }
}

}  // namespace
}  // namespace skiptile::test
