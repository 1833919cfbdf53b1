// Many tokens of bf16, on a CPU with AMX or AVX512-BF16. Those multiply dense pairs faster than
// fp32 vectors can pick sparse ones, so each span of the weight is first spread out with zeros.
#pragma once

#include "cpu/bf16_products.h"
#include "cpu/convert.h"
#include "cpu/prefetch.h"
#include "cpu/threads.h"
#include "sparse24/linear/linear.h"

namespace skiptile::sparse24 {
inline namespace SKIPTILE_ISA {

// The product with one block of tokens. A strip is the rows that a unit takes at once.
template <class Unit>
class Bf16Product {
 public:
  Bf16Product(const LinearParams& params, int first_token, int tokens)
      : params_(params), first_token_(first_token), tokens_(tokens) {
    const size_t skipped = -reinterpret_cast<uintptr_t>(params.staging) % alignof(cpu::Panel);
    panels_ = reinterpret_cast<cpu::Panel*>(static_cast<std::byte*>(params.staging) + skipped);
  }

  void run() {
    const PackedMatrix& weight = params_.weight;
    const int64_t row_bytes = int64_t{2} * weight.columns;
    cpu::parallel_for(round_up(tokens_, cpu::kPanelRows), row_bytes,
                      [&](int64_t begin, int64_t end) {
                        for (auto token = static_cast<int>(begin); token < end; ++token)
                          stage(token);
                      });
    const int strips = ceil_div(weight.bands, cpu::kPanelVectors);
    cpu::parallel_for(strips, tokens_ * row_bytes, [&](int64_t begin, int64_t end) {
      for (auto strip = static_cast<int>(begin); strip < end; strip += kStripsAtOnce) {
        multiply(strip, lesser(kStripsAtOnce, static_cast<int>(end) - strip));
      }
    });
  }

  // Otherwise its results are wrong: the zeros that were added would have turned it into NaN.
  bool is_finite(int token) const { return is_finite_[token]; }

 private:
  static constexpr CpuLayout kLayout{2};
  static constexpr int kColumns = kLayout.columns();
  static constexpr int kSpanChunks = 16;   // a strip's span, spread out, stays in the L1 cache
  static constexpr int kStripsAtOnce = 8;  // their sums and the tokens' span stay in L2
  static_assert(CpuLayout::kRows == cpu::kLanes && kColumns == 2 * cpu::kPanelPairs);
  static_assert(Bf16Block::kTokenStep == cpu::kPanelRows);

  // The tokens' columns in a span of chunks, as a unit's left operand.
  struct Span {
    const Bf16Product& product;
    int first_chunk;
    int chunks;

    int rows() const { return product.tokens_; }
    int pairs() const { return chunks * cpu::kPanelPairs; }
    const cpu::Panel& panel(int token, int pair) const {
      return product.panel(token, first_chunk + pair / cpu::kPanelPairs);
    }
  };

  cpu::Panel& panel(int token, int chunk) const {
    return panels_[int64_t{token / cpu::kPanelRows} * params_.weight.chunks + chunk];
  }

  void stage(int token) {
    using Shorts = cpu::Vector<uint16_t>;
    const Matrix& x = params_.x;
    const int columns = token < tokens_ ? params_.weight.columns : 0;
    Shorts special{};
    for (int chunk = 0; chunk < params_.weight.chunks; ++chunk) {
      const int count = lesser(kColumns, columns - chunk * kColumns);
      const auto element = [&](int at) {
        return x.at<uint16_t>(0, first_token_ + token, chunk * kColumns + at);
      };
      Shorts values{};
      if (count == kColumns && x.column_stride == 1) {
        values = cpu::load<Shorts>(element(0));
      } else {
        for (int at = 0; at < count; ++at) values[at] = *element(at);
      }
      special |= bits_as<Shorts>((values & 0x7f80) == 0x7f80);
      cpu::store(panel(token, chunk).rows + token % cpu::kPanelRows, values);
    }
    is_finite_[token] = !cpu::any(special);
  }

  // For each nibble, the bytes of a kept pair that make columns 2 * half and the next of its group.
  // A high bit makes a zero.
  static constexpr cpu::Column<uint32_t, 1> byte_choices(int half) {
    cpu::Column<uint32_t, 1> choices{};
    for (int nibble = 0; nibble < 16; ++nibble) {
      const auto source = [&](int column) -> uint32_t {
        return column == nibble % 4 ? 0x0100 : column == nibble / 4 ? 0x0302 : 0x8080;
      };
      choices.lanes[nibble] = source(2 * half) | source(2 * half + 1) << 16;
    }
    return choices;
  }

  // One chunk of a band, as vector `part` of kPanelPairs columns.
  static void spread(const std::byte* chunk, int part, cpu::PairColumn* dense) {
    static constexpr cpu::Column<uint32_t, 1> kChoices[2] = {byte_choices(0), byte_choices(1)};
    // Bytes are chosen within each four lanes.
    const auto own_lane =
        bits_as<__m512i>(cpu::Words{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3} * 0x04040404U);
    const __m512i choices[2] = {cpu::load<__m512i>(kChoices), cpu::load<__m512i>(kChoices + 1)};
    auto nibbles = cpu::load<cpu::Words>(chunk + kLayout.nibbles(0, 0));
#pragma GCC unroll 8
    for (int group = 0; group < CpuLayout::kGroups; ++group, nibbles >>= 4) {
      const auto kept = cpu::load<__m512i>(chunk + kLayout.pair(0, group));
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const __m512i bytes =
            _mm512_maskz_permutexvar_epi32(-1, bits_as<__m512i>(nibbles), choices[half]) | own_lane;
        dense[2 * group + half].set(part, bits_as<cpu::Words>(_mm512_shuffle_epi8(kept, bytes)));
      }
    }
  }

  // A last strip with one band takes that band twice.
  const std::byte* chunk_of(int strip, int part, int index) const {
    const PackedMatrix& weight = params_.weight;
    return weight.chunk(lesser(strip * cpu::kPanelVectors + part, weight.bands - 1), index);
  }

  SKIPTILE_HD static void add(const cpu::SumColumn& terms, cpu::SumColumn& sums) {
    for (int part = 0; part < cpu::kPanelVectors; ++part) sums.set(part, sums[part] + terms[part]);
  }

  void multiply(int first_strip, int strips) const {
    [[maybe_unused]] const Unit unit;
    cpu::SumColumn sums[kStripsAtOnce][Bf16Block::kMostTokens];
    cpu::SumColumn span_sums[Bf16Block::kMostTokens];
    cpu::PairColumn dense[kSpanChunks * cpu::kPanelPairs];
    constexpr int kChunkLines = cpu::kPanelVectors * ceil_div(kLayout.bytes(), cpu::kCacheLine);
    cpu::PrefetchQueue<(kSpanChunks + 1) * kChunkLines> ahead;
    // A chunk for each panel, so that even few tokens fetch the whole of the next span.
    const auto fetch_next = [&] {
      for (int line = 0; line < kChunkLines; line += 4) ahead.fetch_some();
    };
    const int all_chunks = params_.weight.chunks;
    for (int first = 0; first < all_chunks; first += kSpanChunks) {
      const Span span{*this, first, lesser(kSpanChunks, all_chunks - first)};
      for (int at = 0; at < strips; ++at) {
        const int strip = first_strip + at;
        for (int part = 0; part < cpu::kPanelVectors; ++part) {
          for (int chunk = 0; chunk < span.chunks; ++chunk) {
            spread(chunk_of(strip, part, first + chunk), part, dense + chunk * cpu::kPanelPairs);
          }
        }
        const bool is_last = at + 1 == strips;
        const int next_strip = is_last ? first_strip : strip + 1;
        const int next_first = is_last ? first + span.chunks : first;
        const int next_chunks = lesser(kSpanChunks, all_chunks - next_first);
        ahead.clear();
        for (int part = 0; part < cpu::kPanelVectors; ++part) {
          ahead.add(chunk_of(next_strip, part, next_first), int64_t{next_chunks} * kLayout.bytes());
        }
        // A span has sums of its own, because one long chain would lose too many digits.
        cpu::SumColumn* own = first == 0 ? sums[at] : span_sums;
        Unit::template multiply<cpu::Sums::kReplace>(span, dense, own, fetch_next);
        for (int token = 0; token < tokens_ && first > 0; ++token) add(own[token], sums[at][token]);
      }
    }
    for (int at = 0; at < strips; ++at) write(first_strip + at, sums[at]);
  }

  void write(int strip, cpu::SumColumn* sums) const {
    const int first_row = strip * cpu::kPanelRows;
    const int rows = lesser(cpu::kPanelRows, params_.weight.rows - first_row);
    cpu::SumColumn bias;
    for (int row = 0; row < cpu::kPanelRows; ++row)
      bias.lanes[row] = params_.row_terms(first_row + row).bias;
    const Matrix& out = params_.out;
    for (int token = 0; token < tokens_; ++token) {
      add(bias, sums[token]);
      cpu::write_floats(sums[token].lanes, rows, out.data, out.dtype,
                        out.offset(0, first_token_ + token, first_row), out.column_stride);
    }
  }

  const LinearParams& params_;
  int first_token_;
  int tokens_;
  cpu::Panel* panels_;
  bool is_finite_[Bf16Block::kMostTokens];
};

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::sparse24
