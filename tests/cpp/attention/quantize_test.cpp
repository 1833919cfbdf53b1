#include "attention/quantize/quantize.h"

#include <gtest/gtest.h>

#include <set>
#include <vector>

namespace skiptile::attention {
namespace {

TEST(Cells, HoldEveryByteOnce) {
  for (const int row_bytes : {64, 128, 256}) {
    std::set<int> offsets;
    for (int at = 0; at < 72 * row_bytes; ++at) {
      offsets.insert(cell_offset(at / row_bytes, at % row_bytes, row_bytes));
    }
    EXPECT_EQ(std::ssize(offsets), 72 * row_bytes);
    EXPECT_EQ(*offsets.rbegin(), 72 * row_bytes - 1);
  }
}

TEST(Float8, RoundsToTheNearestCodeAndTiesToAnEvenOne) {
  for (int code = 0; code < 0x7e; ++code) {
    const float low = float8_e4m3_to_float(code);
    const float middle = (low + float8_e4m3_to_float(code + 1)) / 2;
    EXPECT_EQ(float_to_float8_e4m3(-low), code | 0x80);
    EXPECT_EQ(float_to_float8_e4m3(middle), code + code % 2);
    EXPECT_EQ(float_to_float8_e4m3(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(float_to_float8_e4m3(std::nextafter(middle, kInfinity)), code + 1);
  }
  EXPECT_EQ(float_to_float8_e4m3(kInfinity), 0x7e);
}

// As a GPU lays them out. Each sequence writes one block past its last.
TEST(QuantisedKeys, PackedSequencesKeepToBlocksOfTheirOwn) {
  std::vector<Segment> segments;
  int end = 0;
  for (const int length : {1, 0, 63, 64, 65, 0, 127, 193, 128, 1}) {
    segments.push_back({{}, {end, end + length}});
    end += length;
  }
  EngineParams params{};
  params.shape = {1, 2, 2, 1, end, 64, 64};
  params.mask.sequences = {
      .count = static_cast<int>(segments.size()), .packed = true, .segments = segments.data()};
  const auto cut_from = [&](void* memory) {
    Cutter cut(memory);
    params.quantised =
        cut_quantised_keys(cut, Device::cuda(0), params.shape, params.sequence_count());
    return cut.bytes();
  };
  std::vector<uint8_t> memory(cut_from(nullptr));
  cut_from(memory.data());

  const uint8_t* free = params.quantised.blocks;
  for (int kv_head = 0; kv_head < 2; ++kv_head) {
    for (int sequence = 0; sequence < params.sequence_count(); ++sequence) {
      const RealKeys real(params, sequence);
      for (int block = 0; block <= real.blocks(); ++block) {
        const uint8_t* at = params.block_at(sequence, false, kv_head, real.first_key(block));
        EXPECT_GE(at, free);
        free = at + params.quantised.layout.bytes();
      }
    }
  }
  EXPECT_LE(free, memory.data() + memory.size());
}

}  // namespace
}  // namespace skiptile::attention
