// A thread takes eight columns at a time: two groups, four values and one byte of meta.
#include <mutex>

#include "cuda/launch.cuh"
#include "cuda/packet.cuh"
#include "sparse24/format/format.h"

namespace skiptile::sparse24 {
namespace {

using gpu::Packet;
using Operation = FormatParams::Operation;

constexpr int kThreads = 256;
constexpr int kOctetsInFlight = 4;
constexpr unsigned long long kNoGroup = ~0ULL;

// compress() is the only user, and holds a lock until it has read this back.
__device__ unsigned long long first_too_dense = kNoGroup;

__device__ void record_too_dense(const FormatParams& params, unsigned long long group) {
  if (group >= __ldcg(&first_too_dense)) return;
  atomicMin(&first_too_dense, group);
  *params.found_too_dense = true;
}

// Elements kept in whole words, so that a load needs no unpacking and several can fly at once.
template <class Bits, int kCount>
struct Run {
  static constexpr int kPerWord = 4 / sizeof(Bits);
  static constexpr uint32_t kMask = static_cast<Bits>(~0U);

  Packet<uint32_t, kCount / kPerWord> words;

  __device__ static int shift(int at) { return at % kPerWord * 8 * sizeof(Bits); }
  __device__ uint32_t operator[](int at) const { return words[at / kPerWord] >> shift(at) & kMask; }
  __device__ void set(int at, uint32_t bits) {
    words[at / kPerWord] = (words[at / kPerWord] & ~(kMask << shift(at))) | bits << shift(at);
  }

  __device__ Group<uint32_t> group(int half) const {
    const Run& run = *this;
    return {{run[4 * half], run[4 * half + 1], run[4 * half + 2], run[4 * half + 3]}};
  }
  __device__ void set_group(int half, const Group<uint32_t>& group) {
#pragma unroll
    for (int column = 0; column < 4; ++column) set(4 * half + column, group.column[column]);
  }
};

template <bool kAligned>
struct Octet {
  int batch;
  int row;
  int first;   // the thread's first octet of the row
  int step;    // from there to this one
  int groups;  // 2, or fewer at the row's end

  __device__ int index() const { return first + step; }

  template <class Bits, int kCount>
  __device__ Run<Bits, kCount>* packet(const Matrix& matrix) const {
    return reinterpret_cast<Run<Bits, kCount>*>(matrix.at<Bits>(batch, row, 0)) + first + step;
  }

  // Elements past the row's end read as zeros, which compress to the unused nibble.
  template <class Bits, int kCount>
  __device__ void load(const Matrix& matrix, Run<Bits, kCount>& run) const {
    if constexpr (kAligned) {
      run = *packet<Bits, kCount>(matrix);
    } else {
      run = {};
#pragma unroll
      for (int at = 0; at < kCount; ++at) {
        if (at < groups * kCount / 2)
          run.set(at, *matrix.at<Bits>(batch, row, index() * kCount + at));
      }
    }
  }

  template <class Bits, int kCount>
  __device__ void store(const Matrix& matrix, const Run<Bits, kCount>& run) const {
    if constexpr (kAligned) {
      *packet<Bits, kCount>(matrix) = run;
    } else {
#pragma unroll
      for (int at = 0; at < kCount; ++at) {
        if (at < groups * kCount / 2) *matrix.at<Bits>(batch, row, index() * kCount + at) = run[at];
      }
    }
  }

  __device__ uint8_t& meta_byte(const Meta& meta) const {
    auto* bytes = reinterpret_cast<uint8_t*>(
        meta.words.at<uint32_t>(batch, row, kAligned ? 0 : index() >> 2));
    return kAligned ? (bytes + first)[step] : bytes[index() & 3];
  }

  // Whether this octet has a group `half` whose nibble is good.
  __device__ bool accepts(const Meta& meta, uint32_t nibble, int half) const {
    return half < groups && meta.accept(nibble, batch, row, 2 * index() + half);
  }
};

template <class Bits>
struct PruneByMagnitude {
  Run<Bits, 8> dense;

  __device__ void load(const FormatParams& params, const auto& octet) {
    octet.load(params.weight, dense);
  }
  __device__ void finish(const FormatParams& params, const auto& octet) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Group<uint32_t> group = dense.group(half);
      Group<uint32_t> ranks = group;
      for (uint32_t& rank : ranks.column) rank = magnitude_rank<Bits>(rank, params.encoding);
      dense.set_group(half, keep_top_two(group, ranks));
    }
    octet.store(params.out, dense);
  }
};

template <class Bits, class ScoreBits>
struct PruneByScores {
  Run<Bits, 8> dense;
  Run<ScoreBits, 8> scores;

  __device__ void load(const FormatParams& params, const auto& octet) {
    octet.load(params.weight, dense);
    octet.load(params.scores, scores);
  }
  __device__ void finish(const FormatParams& params, const auto& octet) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Group<uint32_t> ranks = scores.group(half);
      for (uint32_t& rank : ranks.column) rank = score_rank(widen(rank, params.scores.dtype));
      dense.set_group(half, keep_top_two(dense.group(half), ranks));
    }
    octet.store(params.out, dense);
  }
  // A score's bits as an fp32's.
  __device__ static uint32_t widen(uint32_t bits, DType dtype) {
    if (sizeof(ScoreBits) == 4) return bits;
    if (sizeof(ScoreBits) == 2) {
      return dtype == DType::kBFloat16 ? bits << 16 : __float_as_uint(float16_to_float(bits));
    }
    return __float_as_uint(dtype == DType::kInt8 ? static_cast<int8_t>(bits)
                                                 : float8_e4m3_to_float(bits));
  }
};

// For each pattern of non-zeros (column c is bit c), its nibble; 0 for a pattern that is too dense.
constexpr uint64_t kNibbleOfPattern = [] {
  uint64_t table = 0;
  for (uint32_t pattern = 0; pattern < 16; ++pattern) {
    const Group<uint32_t> group{{pattern & 1, pattern & 2, pattern & 4, pattern & 8}};
    const Encoding any_bit{~0U};
    if (is_too_dense<uint32_t>(group, any_bit)) continue;
    table |= uint64_t{compress_group<uint32_t>(group, any_bit).nibble} << 4 * pattern;
  }
  return table;
}();

// Narrow elements are tested and picked a word at a time, or the ALUs would fall behind the memory.
template <class Bits>
struct Compress {
  Run<Bits, 8> dense;

  __device__ void load(const FormatParams& params, const auto& octet) {
    octet.load(params.weight, dense);
  }
  __device__ void finish(const FormatParams& params, const auto& octet) {
    const auto& words = dense.words;
    uint32_t nibbles[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t pattern = non_zeros(&words[half * sizeof(Bits)], params.encoding);
      nibbles[half] = kNibbleOfPattern >> 4 * pattern & 15;
    }
    auto values = pick(words, nibbles[0], nibbles[1]);
    if (nibbles[0] == 0 || nibbles[1] == 0) {
      const int64_t row = int64_t{octet.batch} * params.extent.rows + octet.row;
      record_too_dense(params,
                       row * params.extent.groups() + 2 * octet.index() + (nibbles[0] != 0));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (nibbles[half] != 0) continue;
        nibbles[half] = kUnusedNibble;
        values.set(2 * half, 0);
        values.set(2 * half + 1, 0);
      }
    }
    octet.store(params.values, values);
    octet.meta_byte(params.meta) = nibbles[0] | nibbles[1] << 4;
  }

  __device__ static uint32_t non_zeros(const uint32_t* group, const Encoding& encoding) {
    uint32_t flags;  // the top bit of byte c tells whether column c is non-zero
    if constexpr (sizeof(Bits) == 1) {
      flags = ((group[0] & 0x7f7f7f7f) + 0x7f7f7f7f) | (encoding.twos_complement ? group[0] : 0);
    } else if constexpr (sizeof(Bits) == 2) {
      flags = __byte_perm((group[0] & 0x7fff7fff) + 0x7fff7fff,
                          (group[1] & 0x7fff7fff) + 0x7fff7fff, 0x7531);
    } else {
      const auto flag = [&](int column) { return (group[column] & 0x7fffffff) + 0x7fffffff; };
      flags = __byte_perm(__byte_perm(flag(0), flag(1), 0x73), __byte_perm(flag(2), flag(3), 0x73),
                          0x5410);
    }
    return (flags & 0x80808080) * 0x00204081 >> 28;
  }

  __device__ static Run<Bits, 4> pick(const auto& words, uint32_t first, uint32_t second) {
    if constexpr (sizeof(Bits) == 1) {
      const uint32_t both = first | second << 8;
      const uint32_t bytes = (both & 0x0303) + (both & 0x0c0c) * 4 + 0x4400;
      return {{{__byte_perm(words[0], words[1], bytes)}}};
    } else if constexpr (sizeof(Bits) == 2) {
      const auto bytes = [](uint32_t nibble) {
        return (nibble & 3) * 0x22 + (nibble & 12) * 0x880 + 0x1010;
      };
      return {{{__byte_perm(words[0], words[1], bytes(first)),
                __byte_perm(words[2], words[3], bytes(second))}}};
    } else {
      const auto column = [&](int group, uint32_t at) {
        const uint32_t* four = &words[4 * group];
        return at & 2 ? (at & 1 ? four[3] : four[2]) : (at & 1 ? four[1] : four[0]);
      };
      return {
          {{column(0, first), column(0, first >> 2), column(1, second), column(1, second >> 2)}}};
    }
  }
};

template <class Bits>
struct Decompress {
  Run<Bits, 4> values;
  uint32_t nibbles;

  __device__ void load(const FormatParams& params, const auto& octet) {
    octet.load(params.values, values);
    nibbles = octet.meta_byte(params.meta);
  }
  __device__ void finish(const FormatParams& params, const auto& octet) {
    Run<Bits, 8> dense{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Kept<uint32_t> kept{values[2 * half], values[2 * half + 1], nibbles >> 4 * half & 15};
      if (octet.accepts(params.meta, kept.nibble, half)) dense.set_group(half, expand_group(kept));
    }
    octet.store(params.out, dense);
  }
};

template <class Bits>
struct Mask {
  Run<Bits, 8> dense;
  uint32_t nibbles;

  __device__ void load(const FormatParams& params, const auto& octet) {
    octet.load(params.weight, dense);
    nibbles = octet.meta_byte(params.meta);
  }
  __device__ void finish(const FormatParams& params, const auto& octet) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t nibble = nibbles >> 4 * half & 15;
      if (octet.accepts(params.meta, nibble, half)) {
        dense.set_group(half, mask_group(dense.group(half), nibble));
      }
    }
    octet.store(params.out, dense);
  }
};

template <bool kAligned>
constexpr int kInFlight = kAligned ? kOctetsInFlight : 1;

// The block's x runs along a row and its y over rows. The grid counts (batch, row tile, run).
template <class Work, bool kAligned>
__global__ void __launch_bounds__(kThreads, 2)
    for_each_octet(const __grid_constant__ FormatParams params, const Divisor runs,
                   const Divisor row_tiles) {
  const auto [rest, run] = runs.divide(blockIdx.x);
  const auto [batch, row_tile] = row_tiles.divide(rest);
  const int row = row_tile * blockDim.y + threadIdx.y;
  if (row >= params.extent.rows) return;
  const int octets = 4 * params.extent.meta_words();
  const int first = run * kInFlight<kAligned> * blockDim.x + threadIdx.x;
  const auto octet_in = [&](int slot) {
    const int step = slot * blockDim.x;
    const int groups = kAligned ? 2 : lesser(params.extent.groups() - 2 * (first + step), 2);
    return Octet<kAligned>{batch, row, first, step, groups};
  };
  Work work[kInFlight<kAligned>];
  // Rows that fill their blocks, as real weights do, get straight code with no bounds checks.
  const auto process = [&](auto wanted) {
#pragma unroll
    for (int slot = 0; slot < kInFlight<kAligned>; ++slot) {
      if (wanted(slot)) work[slot].load(params, octet_in(slot));
    }
#pragma unroll
    for (int slot = 0; slot < kInFlight<kAligned>; ++slot) {
      if (wanted(slot)) work[slot].finish(params, octet_in(slot));
    }
  };
  const auto inside = [&](int slot) { return octet_in(slot).index() < octets; };
  if (kAligned && inside(kInFlight<kAligned> - 1)) {
    process([](int) { return true; });
  } else {
    process(inside);
  }
}

template <class Work>
void launch_work(const Context& context, const FormatParams& params) {
  with_bool(params.vector_aligned, [&](auto aligned) {
    const int threads = ceil_div(4 * params.extent.meta_words(), kInFlight<aligned.value>);
    const int runs = ceil_div(threads, kThreads);
    const int along = ceil_div(threads, runs);
    const dim3 block =
        gpu::row_block(along > 16 ? round_up(along, gpu::kWarpSize) : along, kThreads);
    const int row_tiles = ceil_div(params.extent.rows, block.y);
    gpu::launch(context, for_each_octet<Work, aligned.value>,
                {gpu::grid_size(int64_t{params.extent.batches} * row_tiles * runs), block}, params,
                Divisor(runs), Divisor(row_tiles));
  });
}

template <class Bits>
void prune(const Context& context, const FormatParams& params) {
  if (params.scores.data == nullptr) return launch_work<PruneByMagnitude<Bits>>(context, params);
  with_bits(size_of(params.scores.dtype), [&]<class ScoreBits>(ScoreBits) {
    // One-byte scores come only with one-byte weights.
    if constexpr (sizeof(ScoreBits) > 1 || sizeof(Bits) == 1) {
      launch_work<PruneByScores<Bits, ScoreBits>>(context, params);
    }
  });
}

std::mutex compress_mutex;

// In mapped host memory, so that a good weight costs a wait and no copy.
bool* too_dense_flag() {
  static bool* const flag = [] {
    bool* mapped = nullptr;
    gpu::check_cuda(cudaHostAlloc(&mapped, 1, cudaHostAllocPortable | cudaHostAllocMapped));
    return mapped;
  }();
  return flag;
}

template <class Bits>
void compress(const Context& context, FormatParams params) {
  const std::lock_guard lock(compress_mutex);
  const cudaStream_t stream = gpu::stream_of(context);
  params.found_too_dense = too_dense_flag();
  *params.found_too_dense = false;
  launch_work<Compress<Bits>>(context, params);
  gpu::check_cuda(cudaStreamSynchronize(stream));
  if (!*params.found_too_dense) return;
  unsigned long long first = kNoGroup;
  gpu::check_cuda(cudaMemcpyFromSymbolAsync(&first, first_too_dense, sizeof(first), 0,
                                            cudaMemcpyDeviceToHost, stream));
  gpu::check_cuda(cudaMemcpyToSymbolAsync(first_too_dense, &kNoGroup, sizeof(first), 0,
                                          cudaMemcpyHostToDevice, stream));
  gpu::check_cuda(cudaStreamSynchronize(stream));
  params.report_too_dense(static_cast<int64_t>(first));
}

}  // namespace

void run_cuda(const Context& context, const FormatParams& params) {
  with_bits(params.element_bytes, [&]<class Bits>(Bits) {
    switch (params.operation) {
      case Operation::kPrune:
        return prune<Bits>(context, params);
      case Operation::kCompress:
        return compress<Bits>(context, params);
      case Operation::kDecompress:
        return launch_work<Decompress<Bits>>(context, params);
      case Operation::kMask:
        return launch_work<Mask<Bits>>(context, params);
    }
  });
}

}  // namespace skiptile::sparse24
