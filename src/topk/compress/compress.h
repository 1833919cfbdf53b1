// Compressed keys: the mean of each full window of keys.
#pragma once

#include "core/isa.h"
#include "topk/problem.h"

namespace skiptile::topk {

struct Windows {
  Heads k;
  Heads compressed;
  DType dtype;
  int kv_heads;
  int head_dim;
  BlockRules rules;

  Windows() = default;
  // Both tensors are 4-D.
  Windows(const Tensor& k, const Tensor& compressed, const Config& config)
      : k(k),
        compressed(compressed),
        dtype(k.dtype),
        kv_heads(static_cast<int>(k.size(2))),
        head_dim(static_cast<int>(k.size(3))),
        rules(config) {}
};

// Where each sequence's windows begin among those of a packed batch.
struct WindowOffsets {
  SequenceTable sequences;
  BlockRules rules;
  int32_t* data;
  int64_t stride;
  int most;  // offsets that fall can make sequences overlap, and ask for more rows than there are

  WindowOffsets(const SequenceTable& sequences, const Config& config, const Tensor& offsets,
                int64_t most)
      : sequences(sequences),
        rules(config),
        data(static_cast<int32_t*>(offsets.data)),
        stride(offsets.stride(0)),
        most(static_cast<int>(most)) {}

  SKIPTILE_HD int32_t& operator[](int sequence) const { return data[sequence * stride]; }

  // The first key of a row's window, or -1 for a row after the last sequence's.
  SKIPTILE_HD int64_t first_key(int row) const {
    const WindowOffsets& offsets = *this;
    if (row >= offsets[sequences.count()]) return -1;
    int low = 0;
    for (int high = sequences.count(); high - low > 1;) {
      const int middle = (low + high) / 2;
      (offsets[middle] <= row ? low : high) = middle;
    }
    return sequences[low].k_begin + int64_t{row - offsets[low]} * rules.stride.value();
  }
};

struct CompressParams : Windows {
  WindowOffsets offsets;  // which have been written
  int rows;
};

struct UpdateParams : Windows {
  Paging paging;
  IndexView starts;
  FaultSite bad_start;

  struct Range {
    int begin = 0;
    int end = 0;
  };

  // The windows to rewrite; none, after reporting it, for a bad start or length.
  SKIPTILE_HD Range stale_windows(int sequence) const {
    const int length = paging.length(sequence);
    if (length == 0) return {};
    const int64_t start = starts(sequence);
    if (start >= 0 && start <= length) {
      return {rules.windows_in(static_cast<int>(start)), rules.windows_in(length)};
    }
    bad_start.report(sequence, start, length);
    return {};
  }
};

// `k` is [tokens, kv_heads, head_dim], and the arguments have been checked.
void run_compression(const Context& context, const Tensor& k, const Config& config,
                     const CompressedKeys& out, const SequenceTable& sequences);

void run_cuda(const Context& context, const WindowOffsets& offsets);
void run_cuda(const Context& context, const CompressParams& params);
void run_cuda(const Context& context, const UpdateParams& params);
template <Isa>
void run_cpu(const WindowOffsets& offsets);
template <Isa>
void run_cpu(const CompressParams& params);
template <Isa>
void run_cpu(const UpdateParams& params);

}  // namespace skiptile::topk
