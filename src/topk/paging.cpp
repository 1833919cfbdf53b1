#include "topk/paging.h"

#include "topk/config.h"

namespace skiptile::topk {

Paging::Paging(const Checker& check, const PagedCache& cache, const Tensor& page_table,
               const Tensor& lengths, const Config& config, int64_t shortest)
    : shortest(static_cast<int>(shortest)),
      bad_length(check.fault("lengths[{}] is {}, but must be 0 or from {} to the {} tokens that "
                             "page_table covers")),
      bad_page(check.fault("page_table[{}, {}] is {}, but the cache has {} pages")) {
  check_config(check, config);
  const Tensor& k = cache.k;
  check.tensor({"cache.k", k}, 4);
  check.dtype({"cache.k", k}, kFloatTypes);
  check.in_range("the number of pages", k.size(0), 0);
  check.in_range("the page size of cache.k", k.size(1), 1, kMaxKeys);
  check.require(k.size(1) % config.stride == 0, "cache.k has a page size of ", k.size(1),
                ", but needs a multiple of stride ", config.stride);
  check.shaped({"cache.v", cache.v}, shape_of(k));
  check.shaped({"cache.compressed", cache.compressed},
               {k.size(0), k.size(1) / config.stride, k.size(2), k.size(3)});
  check.same_dtype({"cache.v", cache.v}, {"cache.k", k});
  check.same_dtype({"cache.compressed", cache.compressed}, {"cache.k", k});
  check.tensor({"page_table", page_table}, 2);
  check.dtype({"page_table", page_table}, kIndexTypes);
  check.in_range("the batch size", page_table.size(0), 0, 1 << 20);
  check.in_range("the width of page_table", page_table.size(1), 0);
  check.in_range("the number of tokens that page_table covers", page_table.size(1) * k.size(1), 0,
                 kMaxKeys);
  check.shaped({"lengths", lengths}, {page_table.size(0)});
  check.dtype({"lengths", lengths}, kIndexTypes);

  table = IndexView(page_table);
  this->lengths = IndexView(lengths);
  page_size = Divisor(k.size(1));
  batch = static_cast<int>(page_table.size(0));
  pages = static_cast<int>(k.size(0));
  capacity = static_cast<int>(page_table.size(1) * k.size(1));
}

}  // namespace skiptile::topk
