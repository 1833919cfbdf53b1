#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "skiptile/topk.h"
#include "support.h"
#include "topk/attend.h"
#include "topk/select.h"

namespace skiptile::test {
namespace {

using topk::Config;
using topk::Pooling;
using Row = std::vector<double>;

constexpr int64_t kKvHeads = 2;
constexpr Config kSmall{
    .kernel = 16, .stride = 8, .block = 32, .topk = 4, .init_blocks = 1, .local_blocks = 1};

// A workspace of exactly the size asked for.
struct Scratch {
  Array array;

  explicit Scratch(size_t bytes) : array(DType::kInt8, {static_cast<int64_t>(bytes)}) {}
  operator Workspace() const { return {array.data, array.bytes().size()}; }
};

Row row_of(const Tensor& x, int64_t outer, int64_t inner) {
  Row values(x.size(2));
  for (int64_t at = 0; at < x.size(2); ++at) values[at] = get(x, {outer, inner, at});
  return values;
}

// Each head's tokens, read once because get() is slow.
std::vector<std::vector<Row>> rows_by_head(const Tensor& x) {
  std::vector<std::vector<Row>> rows(x.size(1));
  for (int64_t head = 0; head < x.size(1); ++head) {
    for (int64_t at = 0; at < x.size(0); ++at) rows[head].push_back(row_of(x, at, head));
  }
  return rows;
}

double dot(const Row& a, const Row& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double ulp_of(DType dtype) {
  return dtype == DType::kFloat32 ? 0x1p-23 : dtype == DType::kFloat16 ? 0x1p-10 : 0x1p-7;
}

int64_t windows_in(int64_t keys, const Config& config) {
  return keys < config.kernel ? 0 : (keys - config.kernel) / config.stride + 1;
}

// A window adds to a sum once for each stride that it shares with the block.
double pooled(const Row& shares, int64_t block, const Config& config) {
  double score = 0;
  for (int64_t window = 0; window < std::ssize(shares); ++window) {
    const int64_t begin = std::max(window * config.stride, block * config.block);
    const int64_t end =
        std::min(window * config.stride + config.kernel, (block + 1) * config.block);
    const int64_t strides = (end - begin) / config.stride;
    if (strides <= 0) continue;
    score = config.pooling == Pooling::kSum ? score + strides * shares[window]
                                            : std::max(score, shares[window]);
  }
  return score;
}

// Rounding may decide between scores that nearly tie, so more than one list can be right.
testing::AssertionResult is_best_list(const Row& list, const Row& scores) {
  const auto taken = list.begin() + std::min(std::ssize(list), std::ssize(scores));
  auto failure = testing::AssertionFailure()
                 << testing::PrintToString(list) << " for " << testing::PrintToString(scores);
  if (std::count(taken, list.end(), -1) != list.end() - taken) return failure;
  if (std::adjacent_find(list.begin(), taken, std::greater_equal()) != taken) return failure;
  int64_t found = 0;
  double worst_taken = kInfinity;
  double best_left = 0;
  for (int64_t block = 0; block < std::ssize(scores); ++block) {
    if (std::find(list.begin(), taken, block) != taken) {
      ++found;
      worst_taken = std::min(worst_taken, scores[block]);
    } else {
      best_left = std::max(best_left, scores[block]);
    }
  }
  if (found != taken - list.begin() || best_left > worst_taken * (1 + 1e-5)) return failure;
  return testing::AssertionSuccess();
}

struct Length {
  int64_t queries;
  int64_t keys;
};
using Lengths = std::vector<Length>;

Array offsets_of(const Lengths& lengths, int64_t Length::*side, DType dtype, double first = 0) {
  Row offsets{first};
  for (const Length& length : lengths) offsets.push_back(offsets.back() + length.*side);
  return Array::vector(dtype, offsets);
}

int64_t longest_of(const Lengths& lengths, int64_t Length::*side) {
  int64_t longest = 0;
  for (const Length& length : lengths) longest = std::max(longest, length.*side);
  return longest;
}

int64_t last_of(const Tensor& offsets) {
  return static_cast<int64_t>(get(offsets, {offsets.size(0) - 1}));
}

struct Setting {
  Config config = kSmall;
  DType dtype = DType::kFloat32;
  Order order = Order::kRowMajor;
  int64_t group = 2;
  int64_t head_dim = 8;
  std::optional<float> scale = {};
  int64_t margin = 0;  // rows of q, before and after the sequences, that belong to none
};

// A packed batch, with room for every result.
struct Batch : Setting {
  struct Query {
    int64_t row;
    int64_t position;
    int64_t first_key;
    int64_t first_window;
  };

  Lengths lengths;
  Array cu_q;
  Array cu_k;
  Array q;
  Array k;
  Array v;
  Array compressed;
  Array offsets;
  Array blocks;
  Array out;
  Array lse;
  topk::Options options;
  std::vector<Query> queries;

  explicit Batch(Lengths all_lengths, const Setting& setting = {})
      : Setting(setting),
        lengths(std::move(all_lengths)),
        cu_q(offsets_of(lengths, &Length::queries, DType::kInt32, margin)),
        cu_k(offsets_of(lengths, &Length::keys, DType::kInt64)),
        q(dtype, {last_of(cu_q) + margin, kKvHeads * group, head_dim}, order),
        k(dtype, {last_of(cu_k), kKvHeads, head_dim}, order),
        v(dtype, {k.size(0), kKvHeads, head_dim}, order),
        compressed(dtype, {topk::compressed_rows(k.size(0), config), kKvHeads, head_dim}, order),
        offsets(DType::kInt32, {cu_k.size(0)}, order),
        blocks(DType::kInt32, {kKvHeads, q.size(0), config.topk}, order),
        out(dtype, {q.size(0), q.size(1), head_dim}, order),
        lse(DType::kFloat32, {q.size(1), q.size(0)}, order),
        options{.scale = scale, .lse = lse} {
    for (const Array* input : {&q, &k, &v}) fill_with_reals(*input);
    if (lengths.size() != 1 || margin != 0) {
      options.sequences = {cu_q, cu_k, longest_of(lengths, &Length::queries),
                           longest_of(lengths, &Length::keys)};
    }
    Query next{margin, 0, 0, 0};
    for (const Length& length : lengths) {
      for (next.position = length.keys - length.queries; next.position < length.keys;
           ++next.position, ++next.row) {
        queries.push_back(next);
      }
      next.first_key += length.keys;
      next.first_window += windows_in(length.keys, config);
    }
  }

  void compress() const {
    topk::compress_keys({}, k, config, {compressed, offsets}, options.sequences);
  }
  void select() const {
    topk::select({}, q, k, config, blocks,
                 Scratch(topk::select_workspace_bytes(q, k, config, options)), options);
  }
  void attend(const Tensor& lists) const {
    topk::attend({}, q, k, v, lists, config, out,
                 Scratch(topk::attend_workspace_bytes(q, k, config, options)), options);
  }
  void attention() const {
    topk::attention({}, q, k, v, config, out,
                    Scratch(topk::attention_workspace_bytes(q, k, config, options)), options);
  }

  double factor() const { return scale ? *scale : 1 / std::sqrt(head_dim); }

  void expect_means() const {
    Index starts;
    Row exact_offsets{0};
    int64_t first_key = 0;
    for (const Length& length : lengths) {
      for (int64_t at = 0; at + config.kernel <= length.keys; at += config.stride) {
        starts.push_back(first_key + at);
      }
      exact_offsets.push_back(std::ssize(starts));
      first_key += length.keys;
    }
    EXPECT_TRUE(equal(offsets, Array::vector(DType::kInt32, exact_offsets)));
    const auto keys = rows_by_head(k);
    const auto mean = [&](const Index& at) {
      double sum = 0;
      for (int64_t key = 0; at[0] < std::ssize(starts) && key < config.kernel; ++key) {
        sum += keys[at[1]][starts[at[0]] + key][at[2]];
      }
      return sum / config.kernel;
    };
    EXPECT_TRUE(holds(compressed, mean, ulp_of(dtype), 1e-6));
  }

  // One for each block up to the query's own.
  Row block_scores(const Query& query, int64_t kv_head, const std::vector<Row>& windows) const {
    Row shares(windows_in(query.position + 1, config));
    for (int64_t member = 0; member < group; ++member) {
      const Row head = row_of(q, query.row, kv_head * group + member);
      Row weights(shares.size());
      for (size_t at = 0; at < shares.size(); ++at) {
        weights[at] = std::exp(factor() * dot(head, windows[query.first_window + at]));
      }
      const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
      for (size_t at = 0; at < shares.size(); ++at) shares[at] += weights[at] / total;
    }
    Row scores;
    const int64_t own = query.position / config.block;
    for (int64_t block = 0; block <= own; ++block) {
      const bool forced = block < config.init_blocks || block > own - config.local_blocks;
      scores.push_back(forced ? kInfinity : pooled(shares, block, config));
    }
    return scores;
  }

  void expect_best_blocks() const {
    const auto windows = rows_by_head(compressed);
    for (const Query& query : queries) {
      for (int64_t kv_head = 0; kv_head < kKvHeads; ++kv_head) {
        ASSERT_TRUE(is_best_list(row_of(blocks, kv_head, query.row),
                                 block_scores(query, kv_head, windows[kv_head])))
            << "in row " << query.row;
      }
    }
    for (const int64_t first : {int64_t{0}, last_of(cu_q)}) {
      EXPECT_TRUE(holds(blocks.slice(1, first, first + margin), [](const Index&) { return -1; }));
    }
  }

  struct Exact {
    Array out;
    Array lse;
  };

  Exact attention_over(const Tensor& lists) const {
    Exact exact{{DType::kFloat64, {q.size(0), q.size(1), head_dim}},
                {DType::kFloat64, {q.size(1), q.size(0)}}};
    fill(exact.out, [](const Index&) { return 0; });
    fill(exact.lse, [](const Index&) { return -kInfinity; });
    const auto keys = rows_by_head(k);
    const auto values = rows_by_head(v);
    for (const Query& query : queries) {
      for (int64_t head = 0; head < q.size(1); ++head) {
        const Row list = row_of(lists, head / group, query.row);
        const Row channels = row_of(q, query.row, head);
        Row sums(head_dim);
        double total = 0;
        for (int64_t key = 0; key <= query.position; ++key) {
          if (std::count(list.begin(), list.end(), key / config.block) == 0) continue;
          const int64_t at = query.first_key + key;
          const double weight = std::exp(factor() * dot(channels, keys[head / group][at]));
          const Row& value = values[head / group][at];
          total += weight;
          for (int64_t c = 0; c < head_dim; ++c) sums[c] += weight * value[c];
        }
        for (int64_t c = 0; c < head_dim && total != 0; ++c) {
          set(exact.out, {query.row, head, c}, sums[c] / total);
        }
        set(exact.lse, {head, query.row}, std::log(total));
      }
    }
    return exact;
  }

  void expect_outputs(const Exact& exact) const {
    EXPECT_TRUE(holds(
        out, [&](const Index& at) { return get(exact.out, at); }, ulp_of(dtype), 1e-5));
    EXPECT_TRUE(holds(
        lse, [&](const Index& at) { return get(exact.lse, at); }, 0, 1e-5));
  }

  // So that one call cannot pass on what another wrote.
  void spoil_outputs() const {
    for (const Array* output : {&out, &lse}) fill(*output, [](const Index&) { return NAN; });
  }

  void expect_choice_and_attention() const {
    select();
    expect_best_blocks();
    const Exact exact = attention_over(blocks);
    attend(blocks);
    expect_outputs(exact);
    spoil_outputs();
    attention();
    expect_outputs(exact);
  }
};

// The reference of each step starts from the checked result of the step before.
void expect_every_step(const Lengths& lengths, const Setting& setting = {}) {
  const Batch batch(lengths, setting);
  batch.compress();
  batch.expect_means();
  batch.expect_choice_and_attention();
}

SKIPTILE_SUITE_ON_EVERY_ISA(TopkPrefill);

TEST_P(TopkPrefill, RunsInEveryDtypeAndOrder) {
  for (const DType dtype : kFloats) {
    for (const Order order : kAllOrders) {
      expect_every_step({{3, 225}}, {.dtype = dtype, .order = order, .head_dim = 24});
    }
  }
}

TEST_P(TopkPrefill, RunsWithTheSmallestAndLargestHeadsAndGroups) {
  expect_every_step({{2, 161}}, {.group = 1, .head_dim = 128});
  expect_every_step({{2, 161}}, {.group = 7, .head_dim = 64});
  expect_every_step({{1, 161}}, {.group = 64});
}

TEST_P(TopkPrefill, PassesFromDenseToSparseQueries) {
  expect_every_step({{143, 143}}, {.group = 1});
  expect_every_step({{70, 131}, {2, 200}, {5, 5}}, {.group = 1});
  expect_every_step({{64, 128}}, {.group = 1});
}

TEST_P(TopkPrefill, PacksShortAndEmptySequencesBetweenUnusedRows) {
  expect_every_step({{0, 0}, {33, 33}, {31, 31}, {0, 40}, {1, 129}, {4, 194}, {0, 0}},
                    {.group = 1, .margin = 2});
  expect_every_step({{1, 1}});
  expect_every_step({{0, 40}});
  expect_every_step({{0, 0}});
  expect_every_step({}, {.margin = 1});
}

TEST_P(TopkPrefill, FollowsTheConfigAndTheScale) {
  for (const Pooling pooling : {Pooling::kMax, Pooling::kSum}) {
    for (const Config& config : {
             Config{32, 16, 64, 4, 1, 2, pooling},
             Config{32, 32, 32, 3, 0, 0, pooling},   // nothing is forced
             Config{16, 8, 32, 3, 1, 2, pooling},    // everything is
             Config{96, 4, 32, 5, 2, 1, pooling},    // a window is wider than a block
             Config{512, 16, 32, 3, 1, 1, pooling},  // or than the sequence
         }) {
      expect_every_step({{4, 386}}, {.config = config});
    }
  }
  for (const float scale : {-1.5F, 0.0F}) expect_every_step({{2, 300}}, {.scale = scale});
}

TEST_P(TopkPrefill, GivesTiesToTheLowerBlock) {
  const Batch batch({{1, 300}});
  fill(batch.q, [](const Index&) { return 0; });
  batch.select();
  EXPECT_EQ(row_of(batch.blocks, 1, 0), (Row{0, 1, 2, 9}));
}

TEST_P(TopkPrefill, ChoosesByTheCallersCompressedKeys) {
  Batch batch({{2, 200}, {3, 290}});
  batch.compress();
  fill_with_reals(batch.compressed);
  batch.options.compressed = {batch.compressed.slice(0, 0, last_of(batch.offsets)), batch.offsets};
  batch.expect_choice_and_attention();
}

TEST_P(TopkPrefill, AttendsToListsWithRepeatsGapsAndLaterBlocks) {
  const Batch batch({{6, 35}, {3, 200}});
  for (const int64_t count : {0, 1, 5, topk::kMaxListed}) {
    const Array lists(DType::kInt64, {kKvHeads, 9, count}, Order::kColumnMajor);
    fill_with_integers(lists, -1, 6);
    batch.spoil_outputs();
    batch.attend(lists);
    batch.expect_outputs(batch.attention_over(lists));
  }
}

TEST_P(TopkPrefill, RefusesBeforeWriting) {
  Batch batch({{2, 200}, {1, 40}});
  const auto untouched = batch.out.bytes();
  for (const double block : {-2, 7}) {
    fill(batch.blocks, [&](const Index& at) { return at[1] == 2 ? block : 0; });
    EXPECT_TRUE(refuses("blocks holds", [&] { batch.attend(batch.blocks); }));
  }
  EXPECT_TRUE(refuses("workspace has", [&] {
    const size_t bytes = topk::attention_workspace_bytes(batch.q, batch.k, kSmall, batch.options);
    topk::attention({}, batch.q, batch.k, batch.v, kSmall, batch.out, Scratch(bytes - 1),
                    batch.options);
  }));
  batch.compress();
  set(batch.offsets, {2}, last_of(batch.offsets) - 1);
  batch.options.compressed = {batch.compressed, batch.offsets};
  EXPECT_TRUE(refuses("offsets of compressed", [&] { batch.attention(); }));
  set(batch.cu_k, {2}, 241);
  EXPECT_TRUE(refuses("cu_seqlens_k", [&] { batch.attention(); }));
  EXPECT_EQ(batch.out.bytes(), untouched);
}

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

// The tests below run the GPU's index arithmetic on the host. No check reads the values of a GPU's
// tensor, so host memory can stand behind it.
Tensor on_gpu(Tensor tensor) {
  tensor.device = Device::cuda();
  return tensor;
}

Tensor gpu_shape(std::initializer_list<int64_t> shape, DType dtype = DType::kBFloat16) {
  alignas(16) static std::byte never_read;
  return Tensor::contiguous(&never_read, dtype, shape, Device::cuda());
}

topk::Problem packed_on_gpu(int64_t rows, int64_t keys, int64_t group, const Config& config,
                            const topk::Sequences& sequences = {}) {
  const Context context{Device::cuda()};
  const Tensor k = gpu_shape({keys, kKvHeads, 128});
  return topk::packed_problem({"test", context}, gpu_shape({rows, kKvHeads * group, 128}), k, k,
                              config, {sequences});
}

// A row's sequence, position, first key and number of keys, once for each tile that holds it.
std::vector<std::vector<Index>> places_in_tiles(const topk::Problem& problem, int tile_rows) {
  std::vector<std::vector<Index>> places(problem.rows);
  for (int slot = 0; slot < problem.slots(tile_rows); ++slot) {
    const topk::QueryTile tile = problem.tile(slot, tile_rows);
    EXPECT_TRUE(tile.rows >= 0 && tile.rows <= tile_rows);
    for (int token = 0; token < tile.rows; ++token) {
      places.at(tile.first_row + token)
          .push_back({tile.sequence, tile.first_position + token, tile.k_begin, tile.k_length});
    }
  }
  return places;
}

TEST(QueryTiles, HoldEachRowOfAPackedBatchOnce) {
  for (int round = 0; round < 300; ++round) {
    Lengths lengths(random_integer(0, 6));
    for (Length& length : lengths) {
      length.queries = random_integer(0, 2) == 0 ? 0 : random_integer(1, 40);
      length.keys = length.queries + random_integer(0, 9);
    }
    int64_t row = random_integer(0, 1) * random_integer(0, 20);
    const Array cu_q = offsets_of(lengths, &Length::queries, DType::kInt32, row);
    const Array cu_k = offsets_of(lengths, &Length::keys, DType::kInt32);
    const topk::Problem problem = packed_on_gpu(last_of(cu_q) + random_integer(0, 2), last_of(cu_k),
                                                1, kSmall, {on_gpu(cu_q), on_gpu(cu_k), 40, 49});
    std::vector<std::vector<Index>> exact(problem.rows);
    for (int64_t sequence = 0, first_key = 0; sequence < std::ssize(lengths); ++sequence) {
      const auto [queries, keys] = lengths[sequence];
      for (int64_t position = keys - queries; position < keys; ++position) {
        exact[row++].push_back({sequence, position, first_key, keys});
      }
      first_key += keys;
    }
    const auto tile_rows = static_cast<int>(random_integer(1, round % 2 == 0 ? 8 : 64));
    ASSERT_EQ(places_in_tiles(problem, tile_rows), exact) << tile_rows << " rows in a tile";
  }
}

// Sequences may then overlap, but each row must still be cleared or written.
TEST(QueryTiles, StayInsideTheTensorsWithBadOffsets) {
  constexpr int kRows = 60;
  for (int round = 0; round < 300; ++round) {
    const Array offsets(DType::kInt64, {random_integer(2, 7)});
    fill_with_integers(offsets, -10, kRows + 10);
    if (round % 4 == 0) set(offsets, {1}, round % 8 == 0 ? 0x1p62 : -0x1p63);
    const topk::Problem problem = packed_on_gpu(
        kRows, kRows, 1, kSmall, {.cu_seqlens_q = on_gpu(offsets), .max_seqlen_q = 50});
    const auto places = places_in_tiles(problem, static_cast<int>(random_integer(1, 16)));
    for (int row = 0; row < kRows; ++row) {
      ASSERT_TRUE(!places[row].empty() || !problem.sequences.around(row).holds(row));
      for (const Index& place : places[row]) {
        ASSERT_TRUE(place[1] >= 0 && place[1] < place[3] && place[3] <= problem.longest_k);
        ASSERT_TRUE(place[2] >= 0 && place[2] + place[3] <= kRows);
      }
    }
  }
}

TEST(QueryTiles, HoldEachRowOfAPagedBatchOnce) {
  constexpr int64_t kTokens = 7;
  const Context context{Device::cuda()};
  const Tensor k = gpu_shape({9, 16, 1, 64});
  const Array lengths = Array::vector(DType::kInt32, {48, 0, kTokens, 33, 0});
  const topk::Problem problem = topk::paged_problem(
      {"test", context}, gpu_shape({5, kTokens, 1, 64}), {k, k, gpu_shape({9, 2, 1, 64})},
      gpu_shape({5, 3}, DType::kInt32), on_gpu(lengths), kSmall, std::nullopt);
  std::vector<std::vector<Index>> exact;
  for (int64_t sequence = 0; sequence < lengths.size(0); ++sequence) {
    const auto keys = static_cast<int64_t>(get(lengths, {sequence}));
    for (int64_t position = keys - kTokens; position < keys; ++position) {
      exact.push_back({{sequence, position, 0, keys}});
    }
  }
  for (int rows = 1; rows <= kTokens + 1; ++rows) EXPECT_EQ(places_in_tiles(problem, rows), exact);
}

TEST(GpuPlans, KeepTheWorkspaceSmallAt128kTokens) {
  constexpr int64_t kTokens = 128 << 10;
  constexpr size_t kLimit = size_t{512} << 20;
  constexpr Config kNsa{.topk = 16, .local_blocks = 2, .pooling = Pooling::kSum};
  for (const auto& [config, kv_heads] : {std::pair(Config{}, 2), std::pair(kNsa, 4)}) {
    const int heads = 16 * kv_heads;
    for (const int64_t queries : Index{1, 100, 4096, kTokens}) {
      EXPECT_LT(topk::attention_workspace_bytes(gpu_shape({queries, heads, 128}),
                                                gpu_shape({kTokens, kv_heads, 128}), config),
                kLimit);
    }
    const Tensor k = gpu_shape({kTokens, 64, kv_heads, 128});
    for (const int64_t batch : {1, 16, 1024}) {
      EXPECT_LT(topk::decode_workspace_bytes(gpu_shape({batch, 4, heads, 128}),
                                             {k, k, gpu_shape({kTokens, 4, kv_heads, 128})},
                                             gpu_shape({batch, kTokens / 64}, DType::kInt32),
                                             gpu_shape({batch}, DType::kInt32), config),
                kLimit);
    }
  }
}

void expect_plan_to_fit(const topk::Problem& problem, const topk::SelectPlan& plan) {
  using Plan = topk::SelectPlan;
  EXPECT_GE(1 << plan.group_shift, problem.group);
  EXPECT_LE(plan.tile_rows << plan.group_shift, plan.columns());
  EXPECT_GE(plan.chunk_items, 1);
  const topk::Choice last(problem.rules, problem.longest_k - 1);
  if (!last.needs_scores()) return;
  EXPECT_GE(plan.pitch, round_up(last.visible, Plan::kTileKeys));
  EXPECT_GE(plan.splits * plan.split_keys, last.visible);
  EXPECT_EQ(plan.split_keys % Plan::kTileKeys, 0);
  EXPECT_LE(plan.split_keys, Plan::kMaxSplitKeys);
  EXPECT_GE(plan.blocks, round_up(last.candidates, 4));
  const int ranks = plan.blocks > Plan::kSharedCandidates ? plan.blocks : 0;
  EXPECT_GE(plan.item_floats, plan.splits * plan.columns() + plan.tile_rows * (plan.pitch + ranks));
  EXPECT_EQ(plan.item_floats % 4, 0) << "scores are read four at a time";
}

void expect_plan_to_fit(const topk::Problem& problem, const topk::AttendPlan& plan) {
  EXPECT_GE(plan.padded_group, problem.group);
  EXPECT_LE(plan.tile_rows * plan.padded_group, 16 * topk::AttendPlan::kConsumerWarps);
  EXPECT_TRUE(plan.tile_rows >= 1 && plan.tile_rows <= 32) << "a token is a bit of a word";
  EXPECT_GE(plan.splits, 1);
  const int64_t partial_rows =
      plan.splits > 1 ? int64_t{problem.rows} * problem.shape.heads * plan.splits : 0;
  EXPECT_GE(plan.bytes, partial_rows * (problem.shape.head_dim + 1) * sizeof(float));
}

TEST(GpuPlans, FitTheKernelsForEveryGroup) {
  for (int group = 1; group <= topk::kMaxGroup; ++group) {
    for (const int64_t keys : {1, 6144, 6145, 100'001, topk::kMaxKeys}) {
      for (const int64_t rows : {int64_t{1}, std::min<int64_t>(5, keys), keys}) {
        SCOPED_TRACE(testing::PrintToString(Index{group, rows, keys}));
        const topk::Problem problem = packed_on_gpu(rows, keys, group, {});
        expect_plan_to_fit(problem, topk::SelectPlan(problem, Device::cuda()));
        expect_plan_to_fit(problem, topk::AttendPlan(problem, Device::cuda()));
      }
    }
  }
}

TEST(FindThreshold, CutsAtOrAmongTies) {
  constexpr int64_t kHighest = 0x7fffffff;
  for (int round = 0; round < 600; ++round) {
    const int64_t spread = Index{0, 3, kHighest}[round % 3];
    const int64_t base = round % 2 == 0 ? 0 : kHighest - spread;
    std::vector<uint32_t> ranks(random_integer(2, 20));
    for (uint32_t& rank : ranks) rank = base + random_integer(0, spread);
    const auto wanted = static_cast<int>(random_integer(1, std::ssize(ranks) - 1));
    const auto reaching = [&](uint32_t rank) {
      return static_cast<int>(
          std::count_if(ranks.begin(), ranks.end(), [&](uint32_t at) { return at >= rank; }));
    };
    const auto [lowest, highest] = std::minmax_element(ranks.begin(), ranks.end());
    for (const uint32_t threshold : {topk::find_threshold(*lowest, *highest, wanted, reaching),
                                     topk::find_threshold(0, kHighest, wanted, reaching)}) {
      ASSERT_GE(reaching(threshold), wanted);
      ASSERT_LE(reaching(threshold + 1), wanted);
    }
  }
}

}  // namespace
}  // namespace skiptile::test
