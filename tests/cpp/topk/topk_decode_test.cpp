#include <cmath>
#include <numeric>
#include <utility>

#include "core/portable.h"
#include "topk_batch.h"

namespace skiptile::test {
namespace {

// A packed batch's keys on shuffled pages. What no sequence covers is NaN, or -1 in the table.
struct Pages {
  const Batch& batch;
  int64_t page_size;
  Array table;
  Array lengths;
  Array k;
  Array v;
  Array compressed;

  Pages(const Batch& batch, int64_t page_size)
      : batch(batch),
        page_size(page_size),
        table(DType::kInt32,
              {std::ssize(batch.lengths),
               ceil_div(longest_of(batch.lengths, &Length::keys), page_size)},
              batch.order),
        lengths(DType::kInt64, {table.size(0)}),
        k(batch.dtype, {table.elements(), page_size, kKvHeads, batch.head_dim}, batch.order),
        v(batch.dtype, {table.elements(), page_size, kKvHeads, batch.head_dim}, batch.order),
        compressed(batch.dtype,
                   {table.elements(), page_size / batch.config.stride, kKvHeads, batch.head_dim},
                   batch.order) {
    fill(lengths, [&](const Index& at) { return batch.lengths[at[0]].keys; });
    Index unused(table.elements());
    std::iota(unused.begin(), unused.end(), 0);
    fill(table, [&](const Index& at) -> int64_t {
      if (at[1] * page_size >= batch.lengths[at[0]].keys) return -1;
      std::swap(unused[random_integer(0, std::ssize(unused) - 1)], unused.back());
      const int64_t page = unused.back();
      unused.pop_back();
      return page;
    });
    for (const Array* part : {&k, &v, &compressed}) fill(*part, [](const Index&) { return NAN; });
    for (int64_t sequence = 0, row = 0; sequence < table.size(0); ++sequence) {
      for (int64_t key = 0; key < batch.lengths[sequence].keys; ++key, ++row) {
        copy_row(batch.k, row, token_of(k, sequence, key));
        copy_row(batch.v, row, token_of(v, sequence, key));
      }
    }
  }

  static void copy_row(const Tensor& packed, int64_t row, const Tensor& to) {
    fill(to, [&](const Index& at) { return get(packed, {row, at[2], at[3]}); });
  }

  // The row of k, v or compressed that belongs to a position.
  Tensor token_of(const Tensor& part, int64_t sequence, int64_t position) const {
    const auto page = static_cast<int64_t>(get(table, {sequence, position / page_size}));
    const int64_t row = position % page_size * part.size(1) / page_size;
    return part.slice(0, page, page + 1).slice(1, row, row + 1);
  }

  topk::PagedCache cache() const { return {k, v, compressed}; }

  void update(const Row& starts) const {
    topk::update_compressed({}, cache(), table, Array::vector(DType::kInt32, starts), lengths,
                            batch.config);
  }

  void decode(const Tensor& q, const Tensor& out, const std::optional<Tensor>& lse = {}) const {
    const Scratch scratch(topk::decode_workspace_bytes(q, cache(), table, lengths, batch.config));
    topk::decode({}, q, cache(), table, lengths, batch.config, out, scratch, {batch.scale, lse});
  }

  // Only the windows that end at or after `starts` have been written.
  void expect_windows(const Row& starts) const {
    const Array exact = copy_of(compressed);
    fill(exact, [](const Index&) { return NAN; });
    for (int64_t sequence = 0, row = 0; sequence < table.size(0); ++sequence) {
      for (int64_t last = batch.config.kernel - 1; last < batch.lengths[sequence].keys;
           last += batch.config.stride, ++row) {
        if (last < starts[sequence]) continue;
        copy_row(batch.compressed, row, token_of(exact, sequence, last));
      }
    }
    EXPECT_TRUE(equal(compressed, exact));
  }
};

void expect_decode(int64_t tokens, const Index& keys, int64_t page_size, const Setting& setting) {
  Lengths lengths;
  for (const int64_t count : keys) lengths.push_back({count == 0 ? 0 : tokens, count});
  const Batch batch(lengths, setting);
  batch.compress();
  batch.select();
  batch.expect_best_blocks();
  const Batch::Exact exact = batch.attention_over(batch.blocks);

  const Index shape{std::ssize(keys), tokens, batch.q.size(1), batch.head_dim};
  const Array q(batch.dtype, shape, batch.order);
  const Array out(batch.dtype, shape, batch.order);
  const Array lse(DType::kFloat32, {shape[0], shape[2], tokens}, batch.order);
  const auto packed_row = [&](int64_t sequence, int64_t token) {
    return static_cast<int64_t>(get(batch.cu_q, {sequence})) + token;
  };
  fill(q, [&](const Index& at) {
    return keys[at[0]] == 0 ? NAN : get(batch.q, {packed_row(at[0], at[1]), at[2], at[3]});
  });
  const Pages pages(batch, page_size);
  pages.update(Row(keys.size()));
  pages.decode(q, out, lse);
  const auto exact_out = [&](const Index& at) {
    return keys[at[0]] == 0 ? 0 : get(exact.out, {packed_row(at[0], at[1]), at[2], at[3]});
  };
  const auto exact_lse = [&](const Index& at) {
    return keys[at[0]] == 0 ? -kInfinity : get(exact.lse, {at[1], packed_row(at[0], at[2])});
  };
  EXPECT_TRUE(holds(out, exact_out, ulp_of(batch.dtype), 1e-5));
  EXPECT_TRUE(holds(lse, exact_lse, 0, 1e-5));
}

SKIPTILE_SUITE_ON_EVERY_ISA(TopkDecode);

TEST_P(TopkDecode, RewritesTheWindowsThatEndFromTheStartOn) {
  for (const int64_t page_size : {8, 24}) {
    const Batch batch({{0, 79}, {0, 0}, {0, 48}, {0, 48}, {0, 15}});
    batch.compress();
    const Pages pages(batch, page_size);
    for (const Row& starts : {Row{79, 0, 48, 48, 15}, Row{55, 0, 47, 48, 3}, Row(5)}) {
      pages.update(starts);
      pages.expect_windows(starts);
    }
  }
}

TEST_P(TopkDecode, DecodesInEveryDtypeAndOrder) {
  for (const DType dtype : kFloats) {
    for (const Order order : kAllOrders) {
      expect_decode(1, {161}, 16, {.dtype = dtype, .order = order});
    }
  }
}

TEST_P(TopkDecode, DecodesSeveralTokensAcrossABlockEdgeBesidePadding) {
  expect_decode(4, {194, 0, 4, 130}, 24, {.group = 3, .scale = -1.0F});
  expect_decode(2, {0, 0}, 8, {});
  expect_decode(1, {}, 8, {});
}

TEST_P(TopkDecode, RefusesBeforeWriting) {
  const Batch batch({{2, 40}});
  const Pages pages(batch, 16);
  const auto decode = [&] { pages.decode(batch.q.unsqueezed(0), batch.out.unsqueezed(0)); };
  const auto untouched = std::pair(batch.out.bytes(), pages.compressed.bytes());
  EXPECT_TRUE(refuses("starts[0] is 41", [&] { pages.update({41}); }));
  set(pages.table, {0, 2}, 3);
  EXPECT_TRUE(refuses("page_table[0, 2] is 3", [&] { pages.update({0}); }));
  EXPECT_TRUE(refuses("page_table[0, 2] is 3", decode));
  for (const double length : {-1, 1, 49}) {
    set(pages.lengths, {0}, length);
    EXPECT_TRUE(refuses("lengths[0]", decode));
  }
  EXPECT_EQ(std::pair(batch.out.bytes(), pages.compressed.bytes()), untouched);
}

}  // namespace
}  // namespace skiptile::test
