#include "support.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <random>
#include <utility>

#include "core/elements.h"

namespace skiptile::test {
namespace {

// Seeded anew for each test, so that a test draws the same numbers when it runs alone.
std::mt19937_64& generator() {
  static std::mt19937_64 engine;
  static const testing::TestInfo* seeded_for = nullptr;
  const testing::TestInfo* current = testing::UnitTest::GetInstance()->current_test_info();
  if (std::exchange(seeded_for, current) != current) engine.seed();
  return engine;
}

int64_t offset_of(const Tensor& tensor, const Index& index) {
  int64_t offset = 0;
  for (int dim = 0; dim < tensor.rank; ++dim) offset += index.at(dim) * tensor.strides[dim];
  return offset;
}

uint8_t exact_float8(double value) {
  for (int bits = 0; bits < 256; ++bits) {
    if (float8_e4m3_to_float(bits) == value) return bits;
  }
  ADD_FAILURE() << value << " is not an fp8 value";
  return 0;
}

}  // namespace

Array::Array(DType type, const Index& sizes, Order order) {
  dtype = type;
  rank = static_cast<int>(sizes.size());
  int64_t count = 1;
  for (int step = 0; step < rank; ++step) {
    const int dim = order == Order::kColumnMajor ? step : rank - 1 - step;
    shape[dim] = sizes[dim];
    strides[dim] = order == Order::kBackwards ? -count : count;
    count *= sizes[dim];
  }
  bytes_.assign(count * size_of(type), std::byte{0x5a});
  const int64_t first = order == Order::kBackwards && count > 0 ? count - 1 : 0;
  data = bytes_.data() + first * size_of(type);
}

Array Array::vector(DType type, const std::vector<double>& values) {
  Array array(type, {std::ssize(values)});
  fill(array, [&](const Index& at) { return values[at[0]]; });
  return array;
}

double get(const Tensor& tensor, const Index& index) {
  const int64_t offset = offset_of(tensor, index);
  switch (tensor.dtype) {
    case DType::kFloat64:
      return static_cast<const double*>(tensor.data)[offset];
    case DType::kInt64:
      return static_cast<double>(static_cast<const int64_t*>(tensor.data)[offset]);
    case DType::kInt32:
      return static_cast<const int32_t*>(tensor.data)[offset];
    case DType::kUInt32:
      return static_cast<const uint32_t*>(tensor.data)[offset];
    default:
      return load_float(tensor.data, tensor.dtype, offset);
  }
}

void set(const Tensor& tensor, const Index& index, double value) {
  const int64_t offset = offset_of(tensor, index);
  const auto put = [&]<class T>(T element) { static_cast<T*>(tensor.data)[offset] = element; };
  switch (tensor.dtype) {
    case DType::kFloat64:
      return put(value);
    case DType::kInt64:
      return put(static_cast<int64_t>(value));
    case DType::kInt32:
      return put(static_cast<int32_t>(value));
    case DType::kUInt32:
      return put(static_cast<uint32_t>(value));
    case DType::kInt8:
    case DType::kBool:
      return put(static_cast<int8_t>(value));
    case DType::kFloat8E4M3:
      return put(exact_float8(value));
    default:
      return store_float(tensor.data, tensor.dtype, offset, static_cast<float>(value));
  }
}

void for_each_index(const Tensor& tensor, const std::function<void(const Index&)>& body) {
  Index index(tensor.rank);
  for (int64_t left = tensor.elements(); left > 0; --left) {
    body(index);
    for (int dim = tensor.rank - 1; dim >= 0 && ++index[dim] == tensor.shape[dim]; --dim) {
      index[dim] = 0;
    }
  }
}

void fill(const Tensor& tensor, const std::function<double(const Index&)>& value) {
  for_each_index(tensor, [&](const Index& at) { set(tensor, at, value(at)); });
}

Array copy_of(const Tensor& tensor) {
  Array copy(tensor.dtype, Index(tensor.shape.begin(), tensor.shape.begin() + tensor.rank));
  fill(copy, [&](const Index& at) { return get(tensor, at); });
  return copy;
}

int64_t random_integer(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(generator()() % (high - low + 1));
}

void fill_with_integers(const Tensor& tensor, int64_t low, int64_t high) {
  fill(tensor, [&](const Index&) { return random_integer(low, high); });
}

void fill_with_reals(const Tensor& tensor) {
  fill(tensor, [](const Index&) { return std::ldexp(random_integer(-(1 << 24), 1 << 24), -24); });
}

testing::AssertionResult holds(const Tensor& tensor,
                               const std::function<double(const Index&)>& expected, double relative,
                               double absolute) {
  testing::AssertionResult result = testing::AssertionSuccess();
  for_each_index(tensor, [&](const Index& at) {
    const double found = get(tensor, at);
    const double wanted = expected(at);
    if (!result || found == wanted || (std::isnan(found) && std::isnan(wanted))) return;
    const double allowed = relative * std::abs(wanted) + absolute;
    if (std::isfinite(wanted) && std::abs(found - wanted) <= allowed) return;
    result = testing::AssertionFailure()
             << "element " << testing::PrintToString(at) << " is " << found << ", not " << wanted;
  });
  return result;
}

testing::AssertionResult equal(const Tensor& tensor, const Tensor& expected) {
  return holds(tensor, [&](const Index& at) { return get(expected, at); });
}

testing::AssertionResult refuses(const std::string& text, const std::function<void()>& call,
                                 Error::Kind kind) {
  try {
    call();
  } catch (const Error& error) {
    const bool matches = std::string(error.what()).find(text) != std::string::npos;
    return testing::AssertionResult(matches && error.kind() == kind)
           << "it threw kind " << static_cast<int>(error.kind()) << ": " << error.what();
  }
  return testing::AssertionFailure() << "it threw nothing";
}

std::vector<Isa> runnable_isas() {
  return {std::begin(kAllIsas),
          std::upper_bound(std::begin(kAllIsas), std::end(kAllIsas), best_isa())};
}

void OnEveryIsa::SetUp() { setenv("SKIPTILE_CPU_ISA", name_of(GetParam()), 1); }

void OnEveryIsa::TearDown() { unsetenv("SKIPTILE_CPU_ISA"); }

}  // namespace skiptile::test
