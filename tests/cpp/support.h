// What the tests of the public API share.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "core/isa.h"
#include "skiptile/context.h"
#include "skiptile/error.h"
#include "skiptile/tensor.h"

namespace skiptile::test {

using Index = std::vector<int64_t>;

enum class Order { kRowMajor, kColumnMajor, kBackwards };
inline constexpr Order kAllOrders[] = {Order::kRowMajor, Order::kColumnMajor, Order::kBackwards};
inline constexpr DType kFloats[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

// A tensor on a heap block of exactly its size, so that ASan sees a step outside it.
class Array : public Tensor {
 public:
  // Every byte starts as a pattern that no test expects.
  Array(DType type, const Index& sizes, Order order = Order::kRowMajor);
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  Array(Array&&) = default;

  static Array vector(DType type, const std::vector<double>& values);

  const std::vector<std::byte>& bytes() const { return bytes_; }

 private:
  std::vector<std::byte> bytes_;
};

// A workspace of exactly the size asked for.
struct Scratch {
  Array array;

  explicit Scratch(size_t bytes) : array(DType::kInt8, {static_cast<int64_t>(bytes)}) {}
  operator Workspace() const { return {array.data, array.bytes().size()}; }
};

double get(const Tensor& tensor, const Index& index);
void set(const Tensor& tensor, const Index& index, double value);
void for_each_index(const Tensor& tensor, const std::function<void(const Index&)>& body);
void fill(const Tensor& tensor, const std::function<double(const Index&)>& value);
Array copy_of(const Tensor& tensor);

// From `low` to `high` inclusive, the same on every run of a test.
int64_t random_integer(int64_t low, int64_t high);
void fill_with_integers(const Tensor& tensor, int64_t low, int64_t high);
// From -1 to 1.
void fill_with_reals(const Tensor& tensor);

// Each element equals what is expected, or is within a relative and an absolute tolerance of it.
// NaN equals NaN.
testing::AssertionResult holds(const Tensor& tensor,
                               const std::function<double(const Index&)>& expected,
                               double relative = 0, double absolute = 0);
testing::AssertionResult equal(const Tensor& tensor, const Tensor& expected);

// The call throws an Error of that kind, whose message contains `text`.
testing::AssertionResult refuses(const std::string& text, const std::function<void()>& call,
                                 Error::Kind kind = Error::Kind::kValue);

std::vector<Isa> runnable_isas();

// Runs a test once for each instruction set that this CPU has.
class OnEveryIsa : public testing::TestWithParam<Isa> {
 protected:
  void SetUp() override;
  void TearDown() override;
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a type
#define SKIPTILE_SUITE_ON_EVERY_ISA(Suite)                                 \
  using Suite = ::skiptile::test::OnEveryIsa;                              \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, testing::ValuesIn(runnable_isas()), \
                           [](const auto& run) { return name_of(run.param); })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace skiptile::test
