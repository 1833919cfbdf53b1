#include "topk/batches.h"

#include "topk/config.h"

namespace skiptile::topk {

Paging check_paging(const Checker& check, const PagedCache& cache, const Tensor& page_table,
                    const Tensor& lengths, const Config& config, int64_t shortest) {
  check_config(check, config);
  const Tensor& k = cache.k;
  check.tensor({"cache.k", k}, 4);
  check.dtype({"cache.k", k}, kFloatTypes);
  check.in_range("the page size of cache.k", k.size(1), 1, kMaxKeys);
  check.require(k.size(1) % config.stride == 0, "cache.k has a page size of ", k.size(1),
                ", but needs a multiple of stride ", config.stride);
  check.shaped({"cache.v", cache.v}, shape_of(k));
  check.shaped({"cache.compressed", cache.compressed},
               {k.size(0), k.size(1) / config.stride, k.size(2), k.size(3)});
  check.same_dtype({"cache.v", cache.v}, {"cache.k", k});
  check.same_dtype({"cache.compressed", cache.compressed}, {"cache.k", k});
  return {check, k, page_table, lengths, shortest, kMaxKeys};
}

}  // namespace skiptile::topk
