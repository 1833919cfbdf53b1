#include <utility>

#include "core/portable.h"
#include "skiptile/sparse24.h"
#include "support.h"

namespace skiptile::test {
namespace {

constexpr DType kFp8 = DType::kFloat8E4M3;
constexpr DType kWeightTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16, kFp8};

Array packed_array(DType dtype, int64_t rows, int64_t columns) {
  const auto shape = sparse24::packed_shape(rows, columns, dtype, Device::cpu());
  return {dtype, {shape.begin(), shape.end()}};
}

Array integers(DType dtype, const Index& shape, Order order = Order::kRowMajor) {
  Array array(dtype, shape, order);
  fill_with_integers(array, -3, 3);
  return array;
}

Index appended(Index index, int64_t last) {
  index.push_back(last);
  return index;
}

// A weight of small integers, so that every sum is exact, in each of its forms.
struct Layer {
  Array dense;
  Array values;
  Array meta;
  Array data;

  Layer(DType dtype, int64_t rows, int64_t columns, Order order = Order::kRowMajor)
      : dense(dtype, {rows, columns}),
        values(dtype, {rows, columns / 2}, order),
        meta(DType::kInt32, {rows, ceil_div(columns, 32)}, order),
        data(packed_array(dtype, rows, columns)) {
    const Array scores(DType::kFloat32, {rows, columns});
    fill_with_reals(scores);
    sparse24::prune({}, integers(dtype, {rows, columns}), scores, dense);
    sparse24::compress({}, dense, values, meta);
    sparse24::pack({}, values, meta, data);
  }

  sparse24::PackedWeight packed() const { return {data, dense.size(0), dense.size(1)}; }

  void multiply(const Tensor& x, const Tensor& out,
                const sparse24::LinearOptions& options = {}) const {
    sparse24::linear({}, x, packed(), out, Scratch(sparse24::linear_workspace_bytes(x)), options);
  }

  void expect_product(const Tensor& x, const Tensor& out,
                      const sparse24::LinearOptions& options = {}) const {
    multiply(x, out, options);
    const Array rounded = copy_of(out);
    fill(rounded, [&](Index at) {
      const int64_t row = at.back();
      double sum = 0;
      for (at.back() = 0; at.back() < x.size(-1); ++at.back()) {
        sum += get(x, at) * get(dense, {row, at.back()});
      }
      at.pop_back();
      if (options.x_scale) sum *= get(*options.x_scale, at);
      if (options.scale) sum *= get(*options.scale, {row});
      return options.bias ? sum + get(*options.bias, {row}) : sum;
    });
    EXPECT_TRUE(equal(out, rounded));
  }
};

// With every option that the dtype takes.
void expect_linear(DType dtype, const Index& tokens, int64_t rows, int64_t columns,
                   Order order = Order::kRowMajor, DType out_dtype = DType::kFloat32) {
  const Array bias = integers(out_dtype, {rows}, order);
  const Array scale = integers(DType::kFloat32, {rows}, order);
  const Array x_scale = integers(DType::kFloat32, tokens, order);
  Layer(dtype, rows, columns)
      .expect_product(integers(dtype, appended(tokens, columns), order),
                      Array(out_dtype, appended(tokens, rows), order),
                      dtype == kFp8 ? sparse24::LinearOptions{bias, scale, x_scale}
                                    : sparse24::LinearOptions{bias});
}

SKIPTILE_SUITE_ON_EVERY_ISA(Linear);

TEST_P(Linear, UnpacksWhatWasPacked) {
  for (const DType dtype : kWeightTypes) {
    for (const Order order : kAllOrders) {
      for (const auto& [rows, columns] : {std::pair(1, 4), {16, 32}, {17, 68}, {0, 8}, {3, 0}}) {
        const Layer layer(dtype, rows, columns, order);
        const Array values(dtype, {rows, columns / 2}, order);
        const Array meta(DType::kInt32, {rows, layer.meta.size(1)}, order);
        sparse24::unpack({}, layer.packed(), values, meta);
        EXPECT_EQ(values.bytes(), layer.values.bytes());
        EXPECT_EQ(meta.bytes(), layer.meta.bytes());
      }
    }
  }
}

TEST_P(Linear, MultipliesEveryDtypeInEveryOrder) {
  for (const DType dtype : kWeightTypes) {
    for (const Order order : kAllOrders) {
      for (const DType out_dtype : kFloats) expect_linear(dtype, {2}, 17, 36, order, out_dtype);
    }
  }
}

TEST_P(Linear, MultipliesEveryBlockOfTokensAndLongRows) {
  for (const DType dtype : kWeightTypes) {
    expect_linear(dtype, {15}, 18, 8);
    expect_linear(dtype, {1}, 3, 1028);
  }
  expect_linear(DType::kBFloat16, {25}, 1, 4100);  // more than one panel holds
}

TEST_P(Linear, WalksLeadingDimensionsAndEmptyOnes) {
  for (const Order order : kAllOrders) {
    for (const Index& tokens : {Index{}, Index{2, 1, 3}, Index{2, 0}}) {
      expect_linear(kFp8, tokens, 5, 8, order);
    }
  }
  expect_linear(DType::kFloat16, {3}, 0, 8);
  expect_linear(DType::kFloat16, {3}, 5, 0);
}

TEST_P(Linear, NeedsNoOption) {
  for (const DType dtype : kWeightTypes) {
    Layer(dtype, 5, 12).expect_product(integers(dtype, {2, 12}), Array(DType::kFloat16, {2, 5}));
  }
}

TEST_P(Linear, RefusesToPackBeforeWriting) {
  const Layer layer(DType::kFloat16, 20, 8);
  const auto untouched = layer.data.bytes();
  const auto pack_to = [&](const Tensor& data) {
    return [&layer, data] { sparse24::pack({}, layer.values, layer.meta, data); };
  };
  fill_with_integers(layer.values, 4, 5);
  EXPECT_TRUE(refuses("packed has shape", pack_to(layer.data.slice(0, 0, 1))));
  const Array other_dtype = packed_array(DType::kBFloat16, 20, 8);
  EXPECT_TRUE(refuses("packed has dtype", pack_to(other_dtype), Error::Kind::kType));
  const Array strided(DType::kFloat16, {2, 1, layer.data.size(2)}, Order::kColumnMajor);
  EXPECT_TRUE(refuses("must be contiguous", pack_to(strided)));
  set(layer.meta, {19, 0}, 0x5E);
  EXPECT_TRUE(refuses("nibble 5 at row 19, column 4", pack_to(layer.data)));
  EXPECT_EQ(layer.data.bytes(), untouched);
}

TEST_P(Linear, RefusesToMultiplyBeforeWriting) {
  const Layer layer(DType::kFloat32, 8, 8);
  const Array x = integers(DType::kFloat32, {3, 8});
  const Array out(DType::kFloat32, {3, 8});
  const Array scale = integers(DType::kFloat32, {8});
  const auto untouched = out.bytes();
  EXPECT_TRUE(refuses("the weight's K, 8", [&] { layer.multiply(x.slice(1, 0, 4), out); }));
  EXPECT_TRUE(refuses("out has shape", [&] { layer.multiply(x, out.slice(0, 0, 2)); }));
  EXPECT_TRUE(refuses("bias has shape", [&] { layer.multiply(x, out, {scale.slice(0, 0, 7)}); }));
  EXPECT_TRUE(refuses("scale is for fp8", [&] { layer.multiply(x, out, {.scale = scale}); }));
  EXPECT_TRUE(refuses("overlaps x", [&] { layer.multiply(out, out); }));
  EXPECT_TRUE(refuses("workspace has", [&] {
    sparse24::linear({}, x, layer.packed(), out, Scratch(sparse24::linear_workspace_bytes(x) - 1));
  }));
  EXPECT_EQ(out.bytes(), untouched);
}

TEST(LinearWorkspace, IsEmptyOnAGpuUnlessRowsMustBeAligned) {
  const Array array(DType::kBFloat16, {3, 24});
  Tensor x = array;
  x.device = Device::cuda();
  EXPECT_EQ(sparse24::linear_workspace_bytes(x), 0);
  EXPECT_EQ(sparse24::linear_workspace_bytes(x.slice(1, 8, 24)), 0);
  EXPECT_EQ(sparse24::linear_workspace_bytes(x.slice(1, 4, 20)), 3 * 32);
  EXPECT_EQ(sparse24::linear_workspace_bytes(x.slice(1, 0, 12)), 3 * 32);
}

}  // namespace
}  // namespace skiptile::test
