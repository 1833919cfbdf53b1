#include "core/paging.h"

namespace skiptile {

Paging::Paging(const Checker& check, const Tensor& k, const Tensor& page_table,
               const Tensor& lengths, int64_t shortest, int64_t most_keys)
    : shortest(static_cast<int>(shortest)),
      bad_length(check.fault("lengths[{}] is {}, but must be 0 or from {} to the {} tokens that "
                             "page_table covers")),
      bad_page(check.fault("page_table[{}, {}] is {}, but the cache has {} pages")) {
  check.in_range("the number of pages", k.size(0), 0);
  check.tensor({"page_table", page_table}, 2);
  check.dtype({"page_table", page_table}, kIndexTypes);
  check.in_range("the batch size", page_table.size(0), 0, 1 << 20);
  check.in_range("the width of page_table", page_table.size(1), 0);
  check.in_range("the number of tokens that page_table covers", page_table.size(1) * k.size(1), 0,
                 most_keys);
  check.shaped({"lengths", lengths}, {page_table.size(0)});
  check.dtype({"lengths", lengths}, kIndexTypes);

  table = IndexView(page_table);
  this->lengths = IndexView(lengths);
  page_size = Divisor(k.size(1));
  batch = static_cast<int>(page_table.size(0));
  pages = static_cast<int>(k.size(0));
  capacity = static_cast<int>(page_table.size(1) * k.size(1));
}

}  // namespace skiptile
