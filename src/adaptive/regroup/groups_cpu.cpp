// Halves each head's tokens again and again, so that alike ones end up side by side.
#include <algorithm>

#include "adaptive/steps_cpu.h"

namespace skiptile::adaptive {
inline namespace SKIPTILE_ISA {
namespace {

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
  const auto centred = [&](const Token& token) {
    Features result;
    result.add(1, token.features);
    result.add(-1, mean.values);
    return result;
  };
  float spreads[kFeatures] = {};
  for (const Token& token : tokens) {
    const Features distance = centred(token);
    for (int at = 0; at < kFeatures; ++at) spreads[at] += std::abs(distance.values[at]);
  }
  Features axis;
  axis.values[std::ranges::max_element(spreads) - spreads] = 1;
  for (int round = 0; round < kRoundsAtMean; ++round) {
    Features next;
    for (const Token& token : tokens) {
      const Features distance = centred(token);
      next.add(std::copysign(1.0F, axis.dot(distance.values)), distance.values);
    }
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
    if (round == kRoundsAtMedian) break;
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
