// Halves each head's tokens again and again, so that alike ones end up side by side.
#include <algorithm>

#include "adaptive/steps_cpu.h"

namespace skiptile::adaptive {
inline namespace SKIPTILE_ISA {
namespace {

constexpr int kPowerIterations = 3;
constexpr int kRefinements = 2;

struct Features {
  float values[kFeatures] = {};

  SKIPTILE_HD void add(float factor, const float* other) {
    for (int part = 0; part < kFeatures; part += cpu::kLanes) {
      cpu::store(values + part, cpu::load<cpu::Floats>(values + part) +
                                    factor * cpu::load<cpu::Floats>(other + part));
    }
  }
  SKIPTILE_HD float dot(const float* other) const {
    float products[kFeatures];
    for (int at = 0; at < kFeatures; ++at) products[at] = values[at] * other[at];
    for (int left = kFeatures / 2; left > 0; left /= 2) {
      for (int at = 0; at < left; ++at) products[at] += products[at + left];
    }
    return products[0];
  }
  // Keeps products with it in range.
  Features scaled_down() const {
    float largest = FLT_MIN;
    for (const float value : values) largest = greater(largest, std::abs(value));
    Features scaled;
    scaled.add(1 / largest, values);
    return scaled;
  }
};

Features mean_of(std::span<const Token> tokens) {
  Features mean;
  const float share = 1 / static_cast<float>(tokens.size());
  for (const Token& token : tokens) mean.add(share, token.features);
  return mean;
}

Features main_axis(std::span<const Token> tokens) {
  const Features mean = mean_of(tokens);
  Features covariance[kFeatures];
  for (const Token& token : tokens) {
    Features centred;
    centred.add(1, token.features);
    centred.add(-1, mean.values);
#pragma GCC unroll 16
    for (int at = 0; at < kFeatures; ++at) covariance[at].add(centred.values[at], centred.values);
  }
  int widest = 0;
  for (int at = 1; at < kFeatures; ++at) {
    if (covariance[at].values[at] > covariance[widest].values[widest]) widest = at;
  }
  Features axis = covariance[widest].scaled_down();
  for (int iteration = 0; iteration < kPowerIterations; ++iteration) {
    Features next;
    for (int at = 0; at < kFeatures; ++at) next.add(axis.values[at], covariance[at].values);
    axis = next.scaled_down();
  }
  return axis;
}

// NOLINTNEXTLINE(misc-no-recursion): each level halves the tokens
void sort_group(std::span<Token> tokens, int grain, int leaf) {
  if (std::ssize(tokens) <= leaf) return;
  const int half = first_half(static_cast<int>(tokens.size()), grain);
  Features axis = main_axis(tokens);
  for (int round = 0;; ++round) {
    for (Token& token : tokens) token.position = axis.dot(token.features);
    std::ranges::nth_element(tokens, tokens.begin() + half, [](const Token& a, const Token& b) {
      return a.position != b.position ? a.position < b.position : a.index < b.index;
    });
    if (round == kRefinements) break;
    // A step of 2-means that keeps the halves equal.
    axis = mean_of(tokens.subspan(half));
    axis.add(-1, mean_of(tokens.first(half)).values);
    axis = axis.scaled_down();
  }
  sort_group(tokens.first(half), grain, leaf);
  sort_group(tokens.subspan(half), grain, leaf);
}

}  // namespace

void sort_into_groups(const Entry& entry) {
  const Shape& shape = entry.shape;
  const int tile = entry.tiles().size;
  const int64_t cost = int64_t{greater(shape.queries, entry.real_count)} * 64 * sizeof(Token);
  for_each(shape.heads + shape.kv_heads, cost, [&](int head) {
    if (head < shape.heads) {
      sort_group(std::span(entry.queries_of(head), shape.queries), tile, tile / kTileSamples);
    } else {
      sort_group(std::span(entry.keys_of(head - shape.heads), entry.real_count), kBlockKeys,
                 kRunKeys);
    }
  });
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::adaptive
