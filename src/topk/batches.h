// The family's packed and paged batches, as the tables of core.
#pragma once

#include "core/paging.h"
#include "core/sequences.h"
#include "skiptile/topk.h"

namespace skiptile::topk {

// So that a block's index fits 16 bits.
inline constexpr int kMaxKeys = 2'000'000;

inline PackedBatch packed(const Sequences& sequences) {
  return {sequences.cu_seqlens_q, sequences.cu_seqlens_k, sequences.max_seqlen_q,
          sequences.max_seqlen_k};
}

// Checks the cache, the table and the lengths, but not their values.
Paging check_paging(const Checker& check, const PagedCache& cache, const Tensor& page_table,
                    const Tensor& lengths, const Config& config, int64_t shortest);

}  // namespace skiptile::topk
