#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "skiptile/version.h"

namespace skiptile {

enum class DType : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4M3,
  kFloat64,
  kInt8,
  kUInt8,
  kInt16,
  kInt32,
  kUInt32,
  kInt64,
  kBool,
};

// Bytes in one element.
int size_of(DType dtype);

struct Device {
  enum class Kind : uint8_t { kCpu, kCuda };

  Kind kind = Kind::kCpu;
  int index = 0;

  static Device cpu() { return {}; }
  static Device cuda(int index = 0) { return {Kind::kCuda, index}; }
  bool is_cuda() const { return kind == Kind::kCuda; }
  bool operator==(const Device& other) const { return kind == other.kind && index == other.index; }
  bool operator!=(const Device& other) const { return !(*this == other); }
};

// A strided view of memory that the caller owns. Strides count elements and may be negative. They
// may be zero in a tensor that is only read.
struct Tensor {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};

  // A row-major view. A shape is a braced list or any range of integers.
  static Tensor contiguous(const void* data, DType dtype, std::initializer_list<int64_t> shape,
                           Device device = {});
  template <class Shape>
  static Tensor contiguous(const void* data, DType dtype, Shape&& shape, Device device = {}) {
    return view(data, dtype, Sizes(shape), nullptr, device);
  }

  // A view with one stride for each dimension.
  template <class Shape = std::initializer_list<int64_t>,
            class Strides = std::initializer_list<int64_t>>
  static Tensor strided(const void* data, DType dtype, Shape&& shape, Strides&& strides,
                        Device device = {}) {
    const Sizes steps(strides);
    return view(data, dtype, Sizes(shape), &steps, device);
  }

  // A negative `dim` counts from the last dimension.
  int64_t size(int dim) const { return shape[dim < 0 ? dim + rank : dim]; }
  int64_t stride(int dim) const { return strides[dim < 0 ? dim + rank : dim]; }
  int64_t elements() const;

  // Elements [begin, end) of one dimension.
  Tensor slice(int dim, int64_t begin, int64_t end) const;
  Tensor transposed(int dim_a, int dim_b) const;
  // With a new dimension of size 1 before `dim`.
  Tensor unsqueezed(int dim) const;

 private:
  // The start of a range. A count past kMaxRank means that it is too long.
  struct Sizes {
    std::array<int64_t, kMaxRank + 1> values{};
    int count = 0;

    template <class Range>
    explicit Sizes(Range& range) {
      for (const auto value : range) {
        values[count++] = static_cast<int64_t>(value);
        if (count > kMaxRank) break;
      }
    }
  };

  static Tensor view(const void* data, DType dtype, const Sizes& shape, const Sizes* strides,
                     Device device);
};

}  // namespace skiptile
