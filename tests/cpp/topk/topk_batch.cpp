#include "topk_batch.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/portable.h"

namespace skiptile::test {
namespace {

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

}  // namespace

Row row_of(const Tensor& x, int64_t outer, int64_t inner) {
  Row values(x.size(2));
  for (int64_t at = 0; at < x.size(2); ++at) values[at] = get(x, {outer, inner, at});
  return values;
}

double ulp_of(DType dtype) {
  return dtype == DType::kFloat32 ? 0x1p-23 : dtype == DType::kFloat16 ? 0x1p-10 : 0x1p-7;
}

Array offsets_of(const Lengths& lengths, int64_t Length::*side, DType dtype, double first) {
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

Batch::Batch(Lengths all_lengths, const Setting& setting)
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

void Batch::compress() const {
  topk::compress_keys({}, k, config, {compressed, offsets}, options.sequences);
}

void Batch::select() const {
  topk::select({}, q, k, config, blocks,
               Scratch(topk::select_workspace_bytes(q, k, config, options)), options);
}

void Batch::attend(const Tensor& lists) const {
  topk::attend({}, q, k, v, lists, config, out,
               Scratch(topk::attend_workspace_bytes(q, k, config, options)), options);
}

void Batch::attention() const {
  topk::attention({}, q, k, v, config, out,
                  Scratch(topk::attention_workspace_bytes(q, k, config, options)), options);
}

double Batch::factor() const { return scale ? *scale : 1 / std::sqrt(head_dim); }

void Batch::expect_means() const {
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

Row Batch::block_scores(const Query& query, int64_t kv_head,
                        const std::vector<Row>& windows) const {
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

void Batch::expect_best_blocks() const {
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

Batch::Exact Batch::attention_over(const Tensor& lists) const {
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

void Batch::expect_outputs(const Exact& exact) const {
  EXPECT_TRUE(holds(
      out, [&](const Index& at) { return get(exact.out, at); }, ulp_of(dtype), 1e-5));
  EXPECT_TRUE(holds(
      lse, [&](const Index& at) { return get(exact.lse, at); }, 0, 1e-5));
}

void Batch::spoil_outputs() const {
  for (const Array* output : {&out, &lse}) fill(*output, [](const Index&) { return NAN; });
}

void Batch::expect_choice_and_attention() const {
  select();
  expect_best_blocks();
  const Exact exact = attention_over(blocks);
  attend(blocks);
  expect_outputs(exact);
  spoil_outputs();
  attention();
  expect_outputs(exact);
}

}  // namespace skiptile::test
