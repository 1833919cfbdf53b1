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

// Each checks the cache, the table and the lengths, but not their values or the config.
Paging check_paging(const Checker& check, Argument k, Argument v, const Pages& pages,
                    int64_t shortest);
Paging check_paging(const Checker& check, const PagedCache& cache, const Pages& pages,
                    const Config& config, int64_t shortest);

// That `compressed` has a row for each stride of the pages k.
void check_compressed_pages(const Checker& check, Argument compressed, Argument k,
                            const Config& config);

// For a call that takes either.
void refuse_packed_pages(const Checker& check, const Sequences& sequences);

}  // namespace skiptile::topk
