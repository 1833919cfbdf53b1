// The page table of a paged cache.
#pragma once

#include "core/checker.h"
#include "core/elements.h"

namespace skiptile {

struct Paging {
  IndexView table;  // [batch, width]
  IndexView lengths;
  Divisor page_size;
  int batch = 0;
  int pages = 0;
  int capacity = 0;  // tokens that a row of the table covers
  int shortest = 0;  // but for 0, the least valid length
  FaultSite bad_length;
  FaultSite bad_page;

  Paging() = default;
  // For `k` [pages, page_size, ...], which has been checked. Checks the table and the lengths, but
  // not their values.
  Paging(const Checker& check, const Tensor& k, const Tensor& page_table, const Tensor& lengths,
         int64_t shortest, int64_t most_keys);

  // 0, after reporting it, for a length that is out of range.
  SKIPTILE_HD int length(int sequence) const {
    const int64_t found = lengths(sequence);
    if (found == 0 || (found >= shortest && found <= capacity)) return static_cast<int>(found);
    bad_length.report(sequence, found, shortest, capacity);
    return 0;
  }

  // -1 for a page that is out of range.
  SKIPTILE_HD int page(int sequence, int column) const {
    const int64_t found = table.index(sequence, column);
    return found >= 0 && found < pages ? static_cast<int>(found) : -1;
  }

  struct Slot {
    int page;
    int token;
  };

  SKIPTILE_HD Slot slot(int sequence, int position) const {
    const auto [column, token] = page_size.divide(position);
    return {page(sequence, column), token};
  }

  // Reports the bad ones among columns first, first + step, and so on, of those that hold `keys`
  // keys.
  SKIPTILE_HD bool pages_are_good(int sequence, int keys, int first, int step) const {
    bool good = true;
    const int columns = page_size.quotient(keys + page_size.value() - 1);
    for (int column = first; column < columns; column += step) good &= page(sequence, column) >= 0;
    for (int column = first; !good && column < columns; column += step) {
      if (page(sequence, column) < 0)
        bad_page.report(sequence, column, table(sequence, column), pages);
    }
    return good;
  }
};

}  // namespace skiptile
