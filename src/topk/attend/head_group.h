// The CPU's attention for one token's group of heads.
#pragma once

#include "cpu/threads.h"
#include "topk/attend/attend.h"
#include "topk/head_products.h"

namespace skiptile::topk {
inline namespace SKIPTILE_ISA {

// An online softmax over whichever keys it is given.
class HeadGroup {
 public:
  HeadGroup(const AttendParams& params, const QueryTile& tile, int kv_head)
      : params_(params), tile_(tile), kv_head_(kv_head) {
    read_queries(params, tile, kv_head * params.group, params.group, queries_);
    restart();
  }

  void restart() {
    for (int head = 0; head < round_up(params_.group, kHeadsAtOnce); ++head) {
      sums_[head].clear(params_);
      largest_[head] = -kInfinity;
      totals_[head] = Floats{};
    }
  }

  // place_of(tensor, key) finds each key of the ranges. Short ranges share a piece.
  template <class PlaceOf>
  void attend(const Heads& k, const Heads& v, const engine::Interval* ranges, int count,
              const PlaceOf& place_of) {
    int keys[kPieceKeys];
    int held = 0;
    const auto flush = [&] {
      keys_.load(params_, k, held, [&](int row) { return place_of(k, keys[row]); });
      values_.load(params_, v, held, [&](int row) { return place_of(v, keys[row]); });
      attend_piece();
      held = 0;
    };
    for (int at = 0; at < count; ++at) {
      for (int key = ranges[at].begin; key < ranges[at].end; ++key) {
        if (params_.is_real(tile_, key)) keys[held++] = key;
        if (held == kPieceKeys) flush();
      }
    }
    if (held > 0) flush();
  }

  // For tensors that are laid out as k is.
  void attend_tokens(const Heads& k, const Heads& v, const engine::Interval* ranges, int count) {
    attend(k, v, ranges, count, [&](const Heads& tensor, int key) {
      return params_.key_place(tensor, tile_, key, kv_head_);
    });
  }

  void attend_listed() {
    engine::Interval ranges[kMaxListed];
    attend_tokens(params_.k, params_.v, ranges, listed_ranges(ranges));
  }

  // Ends a head's softmax. One that saw no key gives zeros.
  Channels& finish(int member) {
    const float total = sum_of(totals_[member]);
    float* values = sums_[member].values;
    for (int at = 0; at < params_.shape.head_dim; ++at) {
      values[at] = total == 0 ? 0.0F : values[at] / total;
    }
    return sums_[member];
  }

  float log2_sum(int member) const {
    return largest_[member] + __builtin_log2f(sum_of(totals_[member]));
  }

  // Where a head of this token begins in a tensor that is laid out as q is.
  int64_t offset_in(const Heads& tensor, int member) const {
    return params_.query_offset(tensor, tile_, 0, kv_head_ * params_.group + member);
  }

  void write(int member, const Channels& result) const {
    cpu::write_floats(result.values, params_.shape.head_dim, params_.out.data, params_.dtype,
                      offset_in(params_.out, member), params_.out.channel_stride);
  }

 private:
  // The visible keys of each distinct block, in rising order. Returns the number of ranges.
  int listed_ranges(engine::Interval* ranges) const {
    const int end = tile_.first_position + 1;
    if (params_.is_short(tile_)) {
      ranges[0] = {0, end};
      return 1;
    }
    const int size = params_.rules.block.value();
    int count = 0;
    for (int at = 0; at < params_.lists.count; ++at) {
      const auto block = static_cast<int>(params_.lists.entries(kv_head_, tile_.first_row, at));
      const engine::Interval keys{block * size, lesser((block + 1) * size, end)};
      if (block < 0 || keys.begin >= keys.end) continue;
      int place = count;
      while (place > 0 && ranges[place - 1].begin > keys.begin) --place;
      if (place > 0 && ranges[place - 1].begin == keys.begin) continue;
      memmove(ranges + place + 1, ranges + place, (count++ - place) * sizeof(keys));
      ranges[place] = keys;
    }
    return count;
  }

  void attend_piece() {
    for (int first = 0; first < params_.group; first += kHeadsAtOnce) {
      alignas(64) float weights[kHeadsAtOnce][kPieceKeys];
      float shrink[kHeadsAtOnce];
      keys_.multiply_keys(queries_ + first, weights[0], kPieceKeys);
      for (int member = 0; member < kHeadsAtOnce; ++member) {
        float& largest = largest_[first + member];
        const float found = largest_of(weights[member], kPieceKeys);
        shrink[member] = found > largest ? __builtin_exp2f(largest - found) : 1.0F;
        largest = greater(largest, found);
        totals_[first + member] = totals_[first + member] * shrink[member] +
                                  exponentiate(weights[member], kPieceKeys, largest);
      }
      values_.multiply_values(weights, shrink, sums_ + first);
    }
  }

  const AttendParams& params_;
  const QueryTile& tile_;
  int kv_head_;
  float largest_[kMaxGroup];
  Floats totals_[kMaxGroup];
  Channels queries_[kMaxGroup];
  Channels sums_[kMaxGroup];
  Piece keys_;
  Piece values_;
};

// Calls body(tile, kv head) on several threads, for each token that the dense engine leaves.
template <class Body>
void for_each_group(const AttendParams& params, const Body& body) {
  const int64_t slots = params.plan.slots;
  const int64_t cost =
      int64_t{params.lists.count + 1} * params.rules.block.value() * params.shape.head_dim;
  cpu::parallel_for_uneven(slots * params.shape.kv_heads, cost, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const QueryTile tile = params.tile(static_cast<int>(item % slots), 1);
      if (tile.rows == 0 || !params.is_sparse(tile.first_position)) continue;
      body(tile, static_cast<int>(item / slots));
    }
  });
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::topk
