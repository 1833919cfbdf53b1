#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/portable.h"

namespace skiptile {
namespace {

// Whether a sum of terms step * x, each x within its own bounds, can equal a target.
class BoundedSum {
 public:
  explicit BoundedSum(int64_t target) : target_(target) {}

  void add(int64_t step, int64_t low, int64_t high) {
    target_ -= step * (step > 0 ? low : high);
    step = std::abs(step);
    if (step == 0 || low == high) return;
    Term* const end = terms_.data() + count_;
    Term* place = std::find_if(terms_.data(), end, [&](const Term& t) { return t.step <= step; });
    if (place != end && place->step == step) {
      place->limit += high - low;
      return;
    }
    std::copy_backward(place, end, end + 1);
    *place = {step, high - low};
    ++count_;
  }

  bool reachable() {
    int64_t reach = 0;
    for (int index = count_ - 1; index >= 0; --index) {
      terms_[index].reach_after = reach;
      reach += terms_[index].step * terms_[index].limit;
    }
    return 0 <= target_ && target_ <= reach && search(0, target_);
  }

 private:
  struct Term {
    int64_t step = 0;
    int64_t limit = 0;  // x runs from 0 to here
    int64_t reach_after = 0;
  };

  // Terms fall by step, so for ordinary layouts each has one or two candidates.
  bool search(int index, int64_t target) {  // NOLINT(misc-no-recursion): at most 13 deep
    if (index == count_) return target == 0;
    const Term& term = terms_[index];
    const int64_t low = ceil_div(std::max<int64_t>(target - term.reach_after, 0), term.step);
    const int64_t high = std::min(term.limit, target / term.step);
    if (high - low > 2 && target % common_step(index) != 0) return false;
    for (int64_t x = low; x <= high; ++x) {
      if (--budget_ < 0 || search(index + 1, target - x * term.step)) return true;
    }
    return false;
  }

  int64_t common_step(int first) const {
    int64_t divisor = 0;
    for (int index = first; index < count_; ++index)
      divisor = std::gcd(divisor, terms_[index].step);
    return divisor;
  }

  std::array<Term, 2 * Tensor::kMaxRank + 1> terms_;
  int count_ = 0;
  int64_t target_;
  int64_t budget_ = 1 << 22;
};

struct AddressRange {
  int64_t first;
  int64_t last;

  explicit AddressRange(const Tensor& tensor)
      : first(reinterpret_cast<intptr_t>(tensor.data)), last(first + size_of(tensor.dtype) - 1) {
    const int64_t size = last - first + 1;
    for (int dim = 0; dim < tensor.rank; ++dim) {
      const int64_t span = (tensor.shape[dim] - 1) * tensor.strides[dim] * size;
      (span < 0 ? first : last) += span;
    }
  }
};

// Each dimension steps over all that follow it, as in every slice of a row-major tensor.
bool nests(const Tensor& tensor) {
  int64_t span = 0;
  for (int dim = tensor.rank - 1; dim >= 0; --dim) {
    if (tensor.shape[dim] == 1) continue;
    if (tensor.strides[dim] <= span) return false;
    span += (tensor.shape[dim] - 1) * tensor.strides[dim];
  }
  return true;
}

}  // namespace

bool overlap(const Tensor& a, const Tensor& b) {
  if (a.elements() == 0 || b.elements() == 0) return false;
  const AddressRange range_a(a);
  const AddressRange range_b(b);
  if (range_a.last < range_b.first || range_b.last < range_a.first) return false;

  // Counting in the smaller element keeps the common divisors that prune the search.
  const int64_t unit = std::min(size_of(a.dtype), size_of(b.dtype));
  const int64_t size_a = size_of(a.dtype) / unit;
  const int64_t size_b = size_of(b.dtype) / unit;
  BoundedSum sum((reinterpret_cast<intptr_t>(b.data) - reinterpret_cast<intptr_t>(a.data)) / unit);
  for (int dim = 0; dim < a.rank; ++dim) sum.add(a.strides[dim] * size_a, 0, a.shape[dim] - 1);
  for (int dim = 0; dim < b.rank; ++dim) sum.add(-b.strides[dim] * size_b, 0, b.shape[dim] - 1);
  sum.add(1, 1 - size_b, size_a - 1);
  return sum.reachable();
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.elements() == 0 || nests(tensor)) return false;
  // Two indices of one element first differ in some dimension, and may differ anyhow after it.
  for (int first = 0; first < tensor.rank; ++first) {
    if (tensor.shape[first] == 1) continue;
    BoundedSum sum(0);
    sum.add(tensor.strides[first], 1, tensor.shape[first] - 1);
    for (int dim = first + 1; dim < tensor.rank; ++dim) {
      sum.add(tensor.strides[dim], 1 - tensor.shape[dim], tensor.shape[dim] - 1);
    }
    if (sum.reachable()) return true;
  }
  return false;
}

}  // namespace skiptile
