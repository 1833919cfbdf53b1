// What the elements of e4m3 pages are multiplied by.
#pragma once

#include "core/checker.h"

namespace skiptile {

class HeadScales {
 public:
  HeadScales() = default;
  // For `pages` that have been checked.
  HeadScales(const Checker& check, Argument scales, Argument pages);

  SKIPTILE_HD float operator()(int head) const {
    return data_ == nullptr ? 1 : data_[head * stride_];
  }

 private:
  const float* data_ = nullptr;
  int64_t stride_ = 0;
};

// Both kinds of pages have the dtype of `model`, or both are e4m3.
void check_page_types(const Checker& check, Argument k_pages, Argument v_pages, Argument model);

}  // namespace skiptile
