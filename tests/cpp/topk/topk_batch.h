// A packed batch for top-k block attention, and what its results must be.
#pragma once

#include <optional>
#include <vector>

#include "skiptile/topk.h"
#include "support.h"

namespace skiptile::test {

using topk::Config;
using topk::Pooling;
using Row = std::vector<double>;

inline constexpr int64_t kKvHeads = 2;
inline constexpr Config kSmall{
    .kernel = 16, .stride = 8, .block = 32, .topk = 4, .init_blocks = 1, .local_blocks = 1};

Row row_of(const Tensor& x, int64_t outer, int64_t inner);
double ulp_of(DType dtype);

struct Length {
  int64_t queries;
  int64_t keys;
};
using Lengths = std::vector<Length>;

Array offsets_of(const Lengths& lengths, int64_t Length::*side, DType dtype, double first = 0);
int64_t longest_of(const Lengths& lengths, int64_t Length::*side);
int64_t last_of(const Tensor& offsets);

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

  struct Exact {
    Array out;
    Array lse;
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

  explicit Batch(Lengths all_lengths, const Setting& setting = {});

  void compress() const;
  void select() const;
  void attend(const Tensor& lists) const;
  void attention() const;

  Exact attention_over(const Tensor& lists) const;
  // So that one call cannot pass on what another wrote.
  void spoil_outputs() const;

  void expect_means() const;
  void expect_best_blocks() const;
  void expect_outputs(const Exact& exact) const;
  void expect_choice_and_attention() const;

 private:
  double factor() const;
  // One for each block up to the query's own.
  Row block_scores(const Query& query, int64_t kv_head, const std::vector<Row>& windows) const;
};

}  // namespace skiptile::test
