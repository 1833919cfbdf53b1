#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <type_traits>

#if __cplusplus >= 202002L
#include <span>  // programs may count on these headers for it
#endif

namespace skiptile {

// A view of the caller's int64_t values: std::span<const int64_t> for C++17. It converts from that,
// an array or a vector, and in C++20 back to a span.
class Integers {
 public:
  constexpr Integers() = default;
  constexpr Integers(const int64_t* first, size_t count) : data_(first), size_(count) {}

  template <size_t kCount>
  constexpr Integers(const int64_t (&values)[kCount]) : Integers(values, kCount) {}

  template <class Iterator, class = decltype(*std::declval<Iterator>())>
  constexpr Integers(Iterator first, Iterator last)
      : Integers(first == last ? nullptr : &*first, last - first) {}

  template <class Range, class = std::enable_if_t<std::is_convertible_v<
                             decltype(std::data(std::declval<const Range&>())), const int64_t*>>>
  constexpr Integers(const Range& values) : Integers(std::data(values), std::size(values)) {}

  constexpr const int64_t* data() const { return data_; }
  constexpr size_t size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr const int64_t* begin() const { return data_; }
  constexpr const int64_t* end() const { return data_ + size_; }
  constexpr const int64_t& operator[](size_t index) const { return data_[index]; }
  constexpr const int64_t& front() const { return data_[0]; }
  constexpr const int64_t& back() const { return data_[size_ - 1]; }

  constexpr Integers first(size_t count) const { return {data_, count}; }
  constexpr Integers last(size_t count) const { return {end() - count, count}; }
  constexpr Integers subspan(size_t offset) const { return last(size_ - offset); }
  constexpr Integers subspan(size_t offset, size_t count) const { return {data_ + offset, count}; }

 private:
  const int64_t* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace skiptile
