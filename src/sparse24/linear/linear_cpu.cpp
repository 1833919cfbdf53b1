// The weight's rows run across a vector's lanes. A group's four columns of x fill each quarter of
// a vector, so one in-lane permutation by the nibbles picks every row's operand.
#include "cpu/convert.h"
#include "cpu/interrupt.h"
#include "cpu/threads.h"
#include "sparse24/linear/linear.h"

#ifdef __AVX512F__
#include "sparse24/linear/bf16_product.h"
#endif

namespace skiptile::sparse24 {
namespace {

using cpu::Floats;
using cpu::kLanes;
using cpu::Words;

constexpr int kBandRows = CpuLayout::kRows;
constexpr int kBandVectors = kBandRows / kLanes;
constexpr int kChunkColumns = 4 * CpuLayout::kGroups;
constexpr int kMaxTokens = 8;  // whose sums stay in registers
// A row is summed in spans, because one long chain of fp32 additions would lose too many digits.
constexpr int kSpanChunks = 16;
constexpr int kPrefetchBytes = 2048;

// Lane l is four[the two low bits of columns[l]].
SKIPTILE_HD Floats pick(const float* four, Words columns) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutevar_ps(-1, _mm512_maskz_broadcast_f32x4(-1, _mm_loadu_ps(four)),
                                    bits_as<__m512i>(columns));
#elif defined(__AVX2__)
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(four)),
                              bits_as<__m256i>(columns));
#else
  return Floats{four[columns[0] & 3], four[columns[1] & 3], four[columns[2] & 3],
                four[columns[3] & 3]};
#endif
}

template <DType kType>
SKIPTILE_HD cpu::Two<Floats> load_kept(const std::byte* address) {
  if constexpr (kType == DType::kFloat8E4M3) {
    const Words pairs = cpu::widen(cpu::load<cpu::Halves>(address));
    const auto widened = [](Words bits) __attribute__((always_inline)) {
      // Subnormals go through an integer, because a product with one takes a slow path.
      const Words magnitude = bits & 0x7fU;
      const auto integers = bits_as<cpu::Vector<int32_t>>(magnitude);
      const auto small = bits_as<Words>(__builtin_convertvector(integers, Floats) * 0x1p-9F);
      const Words finite = integers < 8 ? small : (magnitude << 20) + (120U << 23);
      return bits_as<Floats>(finite | bits_as<Words>(integers == 0x7f) | (bits & 0x80U) << 24);
    };
    return {widened(pairs), widened(pairs >> 8)};
  } else {
    return cpu::load_pairs<kType>(reinterpret_cast<const Stored<kType>*>(address));
  }
}

// Adds to `totals` the products of kVectors vectors of rows in `chunks` chunks with kTokens rows of
// x, which lie as [chunk, token, column].
template <DType kType, int kTokens, int kVectors>
SKIPTILE_HD void add_span(const std::byte* chunk, int chunks, int first_row, const float* x,
                          Floats (&totals)[kTokens][kVectors]) {
  constexpr CpuLayout kLayout{kType == DType::kFloat32 ? 4 : kType == DType::kFloat8E4M3 ? 1 : 2};
  constexpr int kGroupBytes = kLayout.pair(0, 1) - kLayout.pair(0, 0);
  // With few tokens, each of a pair's two has a sum of its own, or latency would bound the loop.
  constexpr int kChains = kTokens * kVectors <= 4 ? 2 : 1;
  Floats sums[kVectors][kTokens][kChains] = {};
  for (int index = 0; index < chunks; ++index) {
    Words nibbles[kVectors];
    for (int vector = 0; vector < kVectors; ++vector) {
      nibbles[vector] = cpu::load<Words>(chunk + kLayout.nibbles(first_row + vector * kLanes, 0));
    }
#pragma GCC unroll 1
    for (int64_t group = 0; group < CpuLayout::kGroups; ++group) {
      const std::byte* pairs = chunk + kLayout.pair(first_row, 0) + group * kGroupBytes;
      __builtin_prefetch(pairs + kPrefetchBytes);
#pragma GCC unroll 4
      for (int64_t vector = 0; vector < kVectors; ++vector) {
        const auto [low, high] =
            load_kept<kType>(pairs + 2 * vector * kLanes * kLayout.element_bytes);
#pragma GCC unroll 8
        for (int64_t token = 0; token < kTokens; ++token) {
          const float* four = x + token * kChunkColumns + 4 * group;
          sums[vector][token][0] += low * pick(four, nibbles[vector]);
          sums[vector][token][kChains - 1] += high * pick(four, nibbles[vector] >> 2);
        }
        nibbles[vector] >>= 4;
      }
    }
    chunk += kLayout.bytes();
    x += int64_t{kTokens} * kChunkColumns;
  }
#pragma GCC unroll 4
  for (int vector = 0; vector < kVectors; ++vector) {
#pragma GCC unroll 8
    for (int token = 0; token < kTokens; ++token) {
      const Floats* chains = sums[vector][token];
      totals[token][vector] += kChains == 1 ? chains[0] : chains[0] + chains[kChains - 1];
    }
  }
}

// The results of kVectors vectors of a band's rows for kTokens tokens.
template <DType kType, int kTokens, int kVectors>
void multiply(const LinearParams& params, int band, int first_row, int first_token,
              const float* x) {
  const PackedMatrix& weight = params.weight;
  Floats totals[kTokens][kVectors] = {};
  for (int first = 0; first < weight.chunks; first += kSpanChunks) {
    add_span<kType>(weight.chunk(band, first), lesser(kSpanChunks, weight.chunks - first),
                    first_row, x + int64_t{first} * kTokens * kChunkColumns, totals);
  }
  for (int lane = 0; lane < kVectors * kLanes; ++lane) {
    const int row = band * kBandRows + first_row + lane;
    const RowTerms terms = params.row_terms(row);
    for (int token = 0; token < kTokens; ++token) {
      const float sum = totals[token][lane / kLanes][lane % kLanes];
      params.store(first_token + token, row,
                   terms.apply(sum, params.token_scale(first_token + token)));
    }
  }
}

// Tokens go in blocks of 8, then 4, 2 and 1.
int block_tokens(int left) {
  return left >= kMaxTokens ? kMaxTokens : left >= 4 ? 4 : lesser(left, 2);
}

template <DType kType>
void multiply_band(const LinearParams& params, int band, int first_token, int tokens,
                   const float* x) {
  const auto with = [&]<int kTokens>(std::integral_constant<int, kTokens>) {
    constexpr int kVectors = kTokens <= 2 ? lesser(kBandVectors, 2) : 1;
    for (int row = 0; row < kBandRows; row += kVectors * kLanes) {
      multiply<kType, kTokens, kVectors>(params, band, row, first_token, x);
    }
  };
  if (tokens == kMaxTokens) return with(std::integral_constant<int, kMaxTokens>{});
  if (tokens == 4) return with(std::integral_constant<int, 4>{});
  if (tokens == 2) return with(std::integral_constant<int, 2>{});
  with(std::integral_constant<int, 1>{});
}

void widen_block(const LinearParams& params, int first_token, int tokens, float* out) {
  const Matrix& x = params.x;
  for (int column = 0; column < params.weight.chunks * kChunkColumns; column += kChunkColumns) {
    const int count = lesser(kChunkColumns, params.weight.columns - column);
    for (int token = first_token; token < first_token + tokens; ++token, out += kChunkColumns) {
      cpu::read_floats(x.data, x.dtype, x.offset(0, token, column), x.column_stride, count, out);
      for (int at = count; at < kChunkColumns; ++at) out[at] = 0;
    }
  }
}

void multiply_in_fp32(const LinearParams& params, int first_token, int end_token) {
  const PackedMatrix& weight = params.weight;
  auto* multiply = multiply_band<DType::kFloat8E4M3>;
  if (weight.dtype != DType::kFloat8E4M3) {
    with_float_type(weight.dtype, [&](auto type) { multiply = multiply_band<type>; });
  }
  const Panel panel(params.tokens, weight.columns);
  const int64_t pitch = panel.pitch;
  for (int first = first_token; first < end_token; first += panel.tokens) {
    cpu::allow_interrupt();
    const int count = lesser(panel.tokens, end_token - first);
    const auto for_blocks = [&](const auto& body) {
      for (int at = 0; at < count; at += block_tokens(count - at)) {
        body(first + at, block_tokens(count - at),
             static_cast<float*>(params.staging) + at * pitch);
      }
    };
    for_blocks([&](int token, int tokens, float* x) { widen_block(params, token, tokens, x); });
    cpu::parallel_for(weight.bands, count * pitch * kBandRows, [&](int64_t begin, int64_t end) {
      for (auto band = static_cast<int>(begin); band < end; ++band) {
        for_blocks(
            [&](int token, int tokens, float* x) { multiply(params, band, token, tokens, x); });
      }
    });
  }
}

#ifdef __AVX512F__
template <class Unit>
void multiply_in_bf16(const LinearParams& params) {
  const Bf16Block block(params.tokens, params.weight.columns);
  for (int first = 0; first < params.tokens; first += block.tokens) {
    cpu::allow_interrupt();
    const int count = lesser(block.tokens, params.tokens - first);
    Bf16Product<Unit> product(params, first, count);
    product.run();
    for (int token = 0; token < count; ++token) {
      if (!product.is_finite(token)) multiply_in_fp32(params, first + token, first + token + 1);
    }
  }
}
#endif

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const LinearParams& params) {
#ifdef __AVX512F__
  if (Bf16Block::suits(params.weight.dtype, params.tokens)) {
    if (active_isa() == Isa::kAmx) return multiply_in_bf16<cpu::TileUnit>(params);
    if (active_isa() == Isa::kAvx512Bf16) return multiply_in_bf16<cpu::VectorUnit>(params);
  }
#endif
  multiply_in_fp32(params, 0, params.tokens);
}

}  // namespace skiptile::sparse24
