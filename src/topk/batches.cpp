#include "topk/batches.h"

namespace skiptile::topk {

Paging check_paging(const Checker& check, Argument k, Argument v, const Pages& pages,
                    int64_t shortest) {
  check.tensor(k, 4);
  check.dtype(k, kFloatTypes);
  const int64_t page_size = k.tensor->size(1);
  check.require(page_size >= 1 && page_size <= kMaxKeys, "the page size of ", k.name, " is ",
                page_size, ", but must be from 1 to ", kMaxKeys);
  check.shaped(v, shape_of(*k.tensor));
  check.same_dtype(v, k);
  return {check, *k.tensor, pages.page_table, pages.lengths, shortest, kMaxKeys};
}

Paging check_paging(const Checker& check, const PagedCache& cache, const Pages& pages,
                    const Config& config, int64_t shortest) {
  const Argument k("cache.k", cache.k);
  const Paging paging = check_paging(check, k, {"cache.v", cache.v}, pages, shortest);
  check_compressed_pages(check, {"cache.compressed", cache.compressed}, k, config);
  return paging;
}

void check_compressed_pages(const Checker& check, Argument compressed, Argument k,
                            const Config& config) {
  const Tensor& keys = *k.tensor;
  check.require(keys.size(1) % config.stride == 0, k.name, " has a page size of ", keys.size(1),
                ", but needs a multiple of stride ", config.stride);
  check.shaped(compressed,
               {keys.size(0), keys.size(1) / config.stride, keys.size(2), keys.size(3)});
  check.same_dtype(compressed, k);
}

void refuse_packed_pages(const Checker& check, const Sequences& sequences) {
  check.require(!sequences.cu_seqlens_q && !sequences.cu_seqlens_k,
                "page_table is given, so cu_seqlens_q and cu_seqlens_k must not be");
}

}  // namespace skiptile::topk
