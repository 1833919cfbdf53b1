#include "cuda/block_scan.cuh"
#include "rope/gather.h"

namespace skiptile::rope {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsInFlight = 4;
constexpr int kBlocksPerMultiprocessor = 4;

// Row -1 reads as zeros.
template <class Word>
__device__ Word read_word(const GatherParams& params, int64_t row, int64_t word) {
  if (row < 0) return {};
  return *reinterpret_cast<const Word*>(params.cache.row(row) + word * params.cache.word_stride);
}

template <class Word>
__device__ void write_word(const GatherParams& params, int64_t row, int64_t word, Word value) {
  *reinterpret_cast<Word*>(params.out.row(row) + word * params.out.word_stride) = value;
}

template <class Word>
__global__ void __launch_bounds__(kThreads)
    gather_last_rows(const __grid_constant__ GatherParams params) {
  const int64_t sequence = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (sequence >= params.sequences) return;
  const int64_t length = params.lengths(sequence);
  params.check_length(sequence, length);
  const int64_t source = params.fits(length) ? length - 1 : -1;
  for (int64_t word = threadIdx.x; word < params.row.words; word += blockDim.x) {
    write_word(params, sequence, word, read_word<Word>(params, source, word));
  }
}

// Writes to starts[0..kThreads] the running sum of each thread's `rows`, beginning at `base`.
__device__ void scan_rows(int64_t rows, int64_t base, int64_t* starts) {
  starts[threadIdx.x + 1] = base + gpu::scan_block(rows).through;
  if (threadIdx.x == 0) starts[0] = base;
  __syncthreads();
}

// Writes out's rows [begin, end). `source` gives each its cache row, and sees them in rising order.
template <class Word, class Source>
__device__ void copy_rows(const GatherParams& params, int row_threads, int64_t begin, int64_t end,
                          Source source) {
  const int step = kThreads / row_threads;
  const int first = threadIdx.x / row_threads;
  if (first >= step) return;
  for (int64_t row = begin + first; row < end; row += kRowsInFlight * step) {
    int64_t sources[kRowsInFlight];
#pragma unroll
    for (int slot = 0; slot < kRowsInFlight; ++slot) {
      sources[slot] = row + slot * step < end ? source(row + slot * step) : -1;
    }
    for (int64_t word = threadIdx.x % row_threads; word < params.row.words; word += row_threads) {
      Word values[kRowsInFlight];
#pragma unroll
      for (int slot = 0; slot < kRowsInFlight; ++slot) {
        values[slot] = read_word<Word>(params, sources[slot], word);
      }
#pragma unroll
      for (int slot = 0; slot < kRowsInFlight; ++slot) {
        if (row + slot * step < end) write_word(params, row + slot * step, word, values[slot]);
      }
    }
  }
}

// Each block owns a range of output rows and sums the lengths itself, so no workspace is needed.
// The grid's size is bounded, which keeps the work linear.
template <class Word>
__global__ void __launch_bounds__(kThreads)
    gather_prompts(const __grid_constant__ GatherParams params, int row_threads,
                   int64_t block_rows) {
  __shared__ int64_t starts[kThreads + 1];
  __shared__ bool fits[kThreads];
  const int64_t begin = blockIdx.x * block_rows;
  const int64_t end = lesser(begin + block_rows, params.out_rows);
  const bool is_last = blockIdx.x + 1 == gridDim.x;  // it alone reads, and reports, every length

  int64_t total = 0;
  for (int64_t first = 0; first < params.sequences && (is_last || total < end); first += kThreads) {
    const int64_t sequence = first + threadIdx.x;
    const int64_t length = sequence < params.sequences ? params.lengths(sequence) : 0;
    if (is_last) params.check_length(sequence, length);
    fits[threadIdx.x] = params.fits(length);
    // The bound keeps wild lengths from overflowing the sum.
    scan_rows(clamped<int64_t>(length, 0, greater(params.cache_rows, params.out_rows)), total,
              starts);
    const int64_t before = total;
    total = starts[kThreads];

    int owner = 0;
    copy_rows<Word>(params, row_threads, greater(begin, before), lesser(end, total),
                    [&](int64_t row) {
                      for (int jump = kThreads / 2; row >= starts[owner + 1]; jump /= 2) {
                        if (owner + jump < kThreads && starts[owner + jump] <= row) owner += jump;
                      }
                      return fits[owner] ? row - starts[owner] : -1;
                    });
    __syncthreads();
  }
  copy_rows<Word>(params, row_threads, greater(begin, total), end, [](int64_t) { return -1; });
  if (is_last && threadIdx.x == 0 && total != params.out_rows) {
    params.bad_total.report(total, params.out_rows);
  }
}

}  // namespace

void run_cuda(const Context& context, const GatherParams& params) {
  const dim3 block = gpu::row_block(params.row.words, kThreads);
  gpu::with_word(params.row.word_bytes, [&]<class Word>(Word) {
    if (!params.prefill) {
      const unsigned blocks = gpu::grid_size(ceil_div(params.sequences, block.y));
      return gpu::launch(context, gather_last_rows<Word>, {blocks, block}, params);
    }
    const int most = kBlocksPerMultiprocessor * gpu::device_info(context.device).multiprocessors;
    const int64_t rows = greater<int64_t>(params.out_rows, 1);
    const int64_t block_rows = round_up(ceil_div(rows, most), block.y);
    gpu::launch(context, gather_prompts<Word>,
                {gpu::grid_size(ceil_div(rows, block_rows)), kThreads}, params, block.x,
                block_rows);
  });
}

}  // namespace skiptile::rope
