#include "cpu/threads.h"
#include "topk/attend/attend.h"
#include "topk/head_products.h"

namespace skiptile::topk {
namespace {

// Writes a query's distinct blocks up to its own in rising order, and returns how many there are.
int sorted_blocks(const AttendParams& params, const QueryTile& tile, int kv_head, int* blocks) {
  int count = 0;
  for (int at = 0; at < params.lists.count; ++at) {
    const auto block = static_cast<int>(params.lists.entries(kv_head, tile.first_row, at));
    if (block < 0 || block * params.rules.block.value() > tile.first_position) continue;
    int place = count;
    while (place > 0 && blocks[place - 1] > block) --place;
    if (place > 0 && blocks[place - 1] == block) continue;
    memmove(blocks + place + 1, blocks + place, (count++ - place) * sizeof(int));
    blocks[place] = block;
  }
  return count;
}

// The online softmax of one token's group of heads.
class Group {
 public:
  Group(const AttendParams& params, const QueryTile& tile, int kv_head)
      : params_(params), tile_(tile), kv_head_(kv_head) {
    read_queries(params, tile, kv_head * params.group, params.group, queries_);
    for (int head = 0; head < round_up(params.group, kHeadsAtOnce); ++head) {
      sums_[head] = {};
      largest_[head] = -kInfinity;
      totals_[head] = Floats{};
    }
  }

  void attend(int first_key, int count) {
    const auto load = [&](Piece& piece, const Heads& tensor) {
      piece.load(params_, tensor, count, [&](int row) {
        return params_.key_place(tensor, tile_, first_key + row, kv_head_);
      });
    };
    load(keys_, params_.k);
    load(values_, params_.v);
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

  void finish() {
    for (int member = 0; member < params_.group; ++member) {
      const int head = kv_head_ * params_.group + member;
      const float total = sum_of(totals_[member]);
      for (float& value : sums_[member].values) value = total == 0 ? 0.0F : value / total;
      cpu::write_floats(sums_[member].values, params_.shape.head_dim, params_.out.data,
                        params_.dtype, params_.query_offset(params_.out, tile_, 0, head),
                        params_.out.channel_stride);
      params_.store_lse(params_.query_offset(params_.lse, tile_, 0, head),
                        largest_[member] + __builtin_log2f(total));
    }
  }

 private:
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

void attend_row(const AttendParams& params, const QueryTile& tile, int kv_head) {
  int blocks[kMaxListed];
  const int count = sorted_blocks(params, tile, kv_head, blocks);
  const int size = params.rules.block.value();
  Group group(params, tile, kv_head);
  for (int at = 0; at < count; ++at) {
    const int end = lesser((blocks[at] + 1) * size, tile.first_position + 1);
    for (int key = blocks[at] * size; key < end; key += kPieceKeys) {
      group.attend(key, lesser(kPieceKeys, end - key));
    }
  }
  group.finish();
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const AttendParams& params) {
  const int64_t slots = params.plan.slots;
  const int64_t cost =
      int64_t{params.lists.count + 1} * params.rules.block.value() * params.shape.head_dim;
  cpu::parallel_for_uneven(slots * params.shape.kv_heads, cost, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const QueryTile tile = params.tile(static_cast<int>(item % slots), 1);
      if (tile.rows == 0 || !params.is_sparse(tile.first_position)) continue;
      attend_row(params, tile, static_cast<int>(item / slots));
    }
  });
}

template <>
void run_cpu<cpu::kIsa>(const PrepareParams& params) {
  for (int index = 0; params.segments != nullptr && index < params.sequences.count(); ++index) {
    params.write_segment(index);
  }
  for (int row = 0; row < params.rows; ++row) params.clear_if_outside(row, 0, 1);
}

}  // namespace skiptile::topk
