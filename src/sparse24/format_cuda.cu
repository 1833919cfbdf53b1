// A thread takes eight columns at a time: two groups, four values and one byte of meta.
#include <mutex>

#include "cuda/launch.cuh"
#include "cuda/packet.cuh"
#include "sparse24/format.h"

namespace skiptile::sparse24 {
namespace {

using gpu::Packet;
using Operation = FormatParams::Operation;

constexpr int kThreads = 256;
constexpr int kOctetsInFlight = 4;
constexpr unsigned long long kNoGroup = ~0ULL;

// compress() is the only user, and holds a lock until it has read this back.
__device__ unsigned long long first_too_dense = kNoGroup;

template <bool kAligned>
struct Octet {
  int batch;
  int row;
  int index;   // along the row
  int groups;  // 2, or fewer at the row's end

  // Elements past the row's end read as zeros, which compress to the unused nibble.
  template <class T, int kCount>
  __device__ Packet<T, kCount> load(const Matrix& matrix) const {
    Packet<T, kCount> packet{};
    if constexpr (kAligned) {
      if (groups > 0) packet = reinterpret_cast<Packet<T, kCount>*>(matrix.at<T>(batch, row, 0))[index];
    } else {
#pragma unroll
      for (int at = 0; at < kCount; ++at) {
        if (at < groups * kCount / 2) packet[at] = *matrix.at<T>(batch, row, index * kCount + at);
      }
    }
    return packet;
  }

  template <class T, int kCount>
  __device__ void store(const Matrix& matrix, const Packet<T, kCount>& packet) const {
    if constexpr (kAligned) {
      if (groups > 0) reinterpret_cast<Packet<T, kCount>*>(matrix.at<T>(batch, row, 0))[index] = packet;
    } else {
#pragma unroll
      for (int at = 0; at < kCount; ++at) {
        if (at < groups * kCount / 2) *matrix.at<T>(batch, row, index * kCount + at) = packet[at];
      }
    }
  }

  __device__ uint8_t& meta_byte(const Meta& meta) const {
    return reinterpret_cast<uint8_t*>(meta.words.at<uint32_t>(batch, row, index >> 2))[index & 3];
  }

  // Whether this octet has a group `half` whose nibble is good.
  __device__ bool accepts(const Meta& meta, uint32_t nibble, int half) const {
    return half < groups && meta.accept(nibble, batch, row, 2 * index + half);
  }
};

template <class Bits>
__device__ Group<uint32_t> group_of(const Packet<Bits, 8>& dense, int half) {
  return {{dense[4 * half], dense[4 * half + 1], dense[4 * half + 2], dense[4 * half + 3]}};
}

template <class Bits>
__device__ void set_group(Packet<Bits, 8>& dense, int half, const Group<uint32_t>& group) {
#pragma unroll
  for (int column = 0; column < 4; ++column) dense[4 * half + column] = group.column[column];
}

template <class Bits>
struct PruneByMagnitude {
  Packet<Bits, 8> dense;

  __device__ void load(const FormatParams& params, const auto& octet) {
    dense = octet.template load<Bits, 8>(params.weight);
  }
  __device__ void finish(const FormatParams& params, const auto& octet) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Group<uint32_t> group = group_of(dense, half);
      Group<uint32_t> ranks = group;
      for (uint32_t& rank : ranks.column) rank = magnitude_rank<Bits>(rank, params.encoding);
      set_group(dense, half, keep_top_two(group, ranks));
    }
    octet.store(params.out, dense);
  }
};

template <class Bits, class ScoreBits>
struct PruneByScores {
  Packet<Bits, 8> dense;
  Packet<ScoreBits, 8> scores;

  __device__ void load(const FormatParams& params, const auto& octet) {
    dense = octet.template load<Bits, 8>(params.weight);
    scores = octet.template load<ScoreBits, 8>(params.scores);
  }
  __device__ void finish(const FormatParams& params, const auto& octet) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Group<uint32_t> ranks = group_of(scores, half);
      for (uint32_t& rank : ranks.column) rank = score_rank(widen(rank, params.scores.dtype));
      set_group(dense, half, keep_top_two(group_of(dense, half), ranks));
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

template <class Bits>
struct Compress {
  Packet<Bits, 8> dense;

  __device__ void load(const FormatParams& params, const auto& octet) {
    dense = octet.template load<Bits, 8>(params.weight);
  }
  __device__ void finish(const FormatParams& params, const auto& octet) {
    Packet<Bits, 4> values;
    uint32_t nibbles = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Group<uint32_t> group = group_of(dense, half);
      Kept<uint32_t> kept = compress_group<Bits>(group, params.encoding);
      if (is_too_dense<Bits>(group, params.encoding)) {
        kept = {0, 0, kUnusedNibble};
        const int64_t row = int64_t{octet.batch} * params.extent.rows + octet.row;
        const unsigned long long index = row * params.extent.groups() + 2 * octet.index + half;
        if (index < __ldcg(&first_too_dense)) atomicMin(&first_too_dense, index);
      }
      values[2 * half] = kept.low;
      values[2 * half + 1] = kept.high;
      nibbles |= kept.nibble << 4 * half;
    }
    octet.store(params.values, values);
    octet.meta_byte(params.meta) = nibbles;
  }
};

template <class Bits>
struct Decompress {
  Packet<Bits, 4> values;
  uint32_t nibbles;

  __device__ void load(const FormatParams& params, const auto& octet) {
    values = octet.template load<Bits, 4>(params.values);
    nibbles = octet.meta_byte(params.meta);
  }
  __device__ void finish(const FormatParams& params, const auto& octet) {
    Packet<Bits, 8> dense{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Kept<uint32_t> kept{values[2 * half], values[2 * half + 1], nibbles >> 4 * half & 15};
      if (octet.accepts(params.meta, kept.nibble, half)) set_group(dense, half, expand_group(kept));
    }
    octet.store(params.out, dense);
  }
};

template <class Bits>
struct Mask {
  Packet<Bits, 8> dense;
  uint32_t nibbles;

  __device__ void load(const FormatParams& params, const auto& octet) {
    dense = octet.template load<Bits, 8>(params.weight);
    nibbles = octet.meta_byte(params.meta);
  }
  __device__ void finish(const FormatParams& params, const auto& octet) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t nibble = nibbles >> 4 * half & 15;
      if (octet.accepts(params.meta, nibble, half)) {
        set_group(dense, half, mask_group(group_of(dense, half), nibble));
      }
    }
    octet.store(params.out, dense);
  }
};

template <bool kAligned>
constexpr int kInFlight = kAligned ? kOctetsInFlight : 1;

// The block's x runs along a row and its y over rows. The grid counts (batch, row tile, run).
template <class Work, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    for_each_octet(const __grid_constant__ FormatParams params, const Divisor runs,
                   const Divisor row_tiles) {
  const auto [rest, run] = runs.divide(blockIdx.x);
  const auto [batch, row_tile] = row_tiles.divide(rest);
  const int row = row_tile * blockDim.y + threadIdx.y;
  if (row >= params.extent.rows) return;
  const int octets = 4 * params.extent.meta_words();
  const auto octet_in = [&](int slot) {
    const int index = (run * kInFlight<kAligned> + slot) * blockDim.x + threadIdx.x;
    return Octet<kAligned>{batch, row, index, lesser(params.extent.groups() - 2 * index, 2)};
  };
  Work work[kInFlight<kAligned>];
#pragma unroll
  for (int slot = 0; slot < kInFlight<kAligned>; ++slot) {
    if (octet_in(slot).index < octets) work[slot].load(params, octet_in(slot));
  }
#pragma unroll
  for (int slot = 0; slot < kInFlight<kAligned>; ++slot) {
    if (octet_in(slot).index < octets) work[slot].finish(params, octet_in(slot));
  }
}

template <class Work>
void launch_work(const Context& context, const FormatParams& params) {
  with_bool(params.vector_aligned, [&](auto aligned) {
    const int threads = ceil_div(4 * params.extent.meta_words(), kInFlight<aligned.value>);
    const int runs = ceil_div(threads, kThreads);
    const int along = ceil_div(threads, runs);
    const dim3 block = gpu::row_block(along > 16 ? round_up(along, gpu::kWarpSize) : along, kThreads);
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

template <class Bits>
void compress(const Context& context, const FormatParams& params) {
  const std::lock_guard lock(compress_mutex);
  const cudaStream_t stream = gpu::stream_of(context);
  launch_work<Compress<Bits>>(context, params);
  unsigned long long first = kNoGroup;
  gpu::check_cuda(cudaMemcpyFromSymbolAsync(&first, first_too_dense, sizeof(first), 0,
                                            cudaMemcpyDeviceToHost, stream));
  gpu::check_cuda(cudaStreamSynchronize(stream));
  if (first == kNoGroup) return;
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
