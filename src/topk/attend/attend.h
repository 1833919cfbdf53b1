// Attention over each query's own list of blocks.
#pragma once

#include <span>

#include "attention/plan/masks.h"
#include "core/isa.h"
#include "topk/problem.h"

namespace skiptile::topk {

// Which keys a token attends to, in the order of NSA's gates. Other calls have only the second.
enum class Branch { kCompressed, kSelected, kWindow };
inline constexpr int kBranches = 3;
inline constexpr int kPageParts = 32;  // of a row of the page table, which a GPU checks apart

// How a GPU divides the work. A warp holds 16 (token, head) pairs.
struct AttendPlan {
  static constexpr int kConsumerWarps = 11;
  static constexpr int kWarpgroupPairs = 192;
  static constexpr int kMaxSplits = 64;

  bool alone = false;  // each warp loads its one token's keys for itself
  int padded_group = 0;
  int tile_rows = 1;
  int warps = 0;     // of a block, with its loader
  int resident = 1;  // blocks that share a multiprocessor
  int slots = 0;
  int splits = 1;  // of each list; with more than one, partial outputs go through the workspace
  int64_t partial_rows = 0;
  size_t bytes = 0;

  AttendPlan() = default;
  AttendPlan(const Problem& problem, Device device, Branch branch = Branch::kSelected);

  // For Hopper's kernel, which has whole warpgroups and splits no list.
  static AttendPlan for_warpgroups(const Problem& problem);
};

// out and lse, where they are wanted.
struct Outputs {
  Heads out;
  Heads lse;               // as [batch, tokens, heads, 1]
  int* saw_nan = nullptr;  // if given, a GPU sets it when an output is not finite

  SKIPTILE_HD void store_lse(int64_t offset, float log2_sum) const {
    if (lse.data != nullptr) static_cast<float*>(lse.data)[offset] = log2_sum * engine::kLn2;
  }
};

struct AttendParams : Problem, Outputs {
  AttendPlan plan;
  BlockLists lists;
  int block_limit = 0;
  FaultSite bad_block;
  float* partials = nullptr;
  // Where no selection has checked the pages: [batch, kPageParts], not zero for a part with a bad
  // one.
  int* bad_pages = nullptr;
  int* next_job = nullptr;
  Branch branch = Branch::kSelected;
  int window = 0;
  Heads gates;  // NSA's, with a channel for each branch
  DType gates_dtype = DType::kFloat32;

  // Otherwise a token attends to all in its reach, unless its list is empty.
  SKIPTILE_HD bool follows_lists(const QueryTile& tile) const {
    return branch == Branch::kSelected && !is_short(tile);
  }

  // The rows of k and v that a token may see.
  SKIPTILE_HD engine::Interval reach(int position) const {
    const int end = greater(position + 1, 0);
    if (branch == Branch::kCompressed) return {0, rules.windows_in(end)};
    return {branch == Branch::kWindow ? greater(end - window, 0) : 0, end};
  }

  // A tile whose `k_begin` counts this branch's rows.
  SKIPTILE_HD QueryTile branch_tile(int slot, int tile_rows) const {
    QueryTile found = tile(slot, tile_rows);
    if (branch == Branch::kCompressed && found.rows > 0) found.k_begin = first_compressed(found);
    return found;
  }

  SKIPTILE_HD RowPlace row_place(const Heads& tensor, const QueryTile& tile, int key,
                                 int kv_head) const {
    if (branch != Branch::kCompressed) return key_place(tensor, tile, key, kv_head);
    return window_place(tensor, tile.sequence, tile.k_begin, key, kv_head);
  }

  SKIPTILE_HD float gate(Branch of, const QueryTile& tile, int token, int head) const {
    return load_float(
        gates.data, gates_dtype,
        query_offset(gates, tile, token, head) + static_cast<int>(of) * gates.channel_stride);
  }

  // A GPU adds NSA's branches up in `out`. The first leaves its gate to the second.
  struct Blend {
    float held;
    float own;
  };
  SKIPTILE_HD bool blends() const { return gates.data != nullptr && branch != Branch::kCompressed; }
  SKIPTILE_HD Blend blend(const QueryTile& tile, int token, int head) const {
    if (tile.first_position < 0) return {1, 0};  // a padding slot's gates may hold anything
    return {branch == Branch::kSelected ? gate(Branch::kCompressed, tile, token, head) : 1.0F,
            gate(branch, tile, token, head)};
  }

  SKIPTILE_HD bool is_entry(int64_t block) const { return block >= -1 && block < block_limit; }

  // False, after reporting it, for an entry that is neither -1 nor a block.
  SKIPTILE_HD bool accept(int64_t block, int kv_head, int row) const {
    if (is_entry(block)) return true;
    bad_block.report(block, kv_head, row, block_limit);
    return false;
  }
};

// What a packed call does first: it reports bad offsets, clears the rows that no sequence holds,
// and lists the queries before `first_position` for the engine.
struct PrepareParams : Problem, Outputs {
  BlockLists chosen;
  engine::Segment* segments = nullptr;
  int* next_job = nullptr;  // a masked pass's counter, to be cleared

  SKIPTILE_HD void write_segment(int index) const {
    const Sequence sequence = sequences[index];
    const int earlier_keys = sequence.k_length - sequence.q_length;
    const int queries = clamped(first_position - earlier_keys, 0, sequence.q_length);
    const auto k_begin = static_cast<int>(sequence.k_begin);
    segments[index] = {{sequence.q_begin, sequence.q_begin + queries},
                       {k_begin, k_begin + earlier_keys + queries}};
  }

  // A row is shared between `step` callers.
  SKIPTILE_HD void clear_if_outside(int row, int first, int step) const {
    if (sequences.around(row).holds(row)) return;
    for (int head = 0; head < shape.heads && out.data != nullptr; ++head) {
      for (int channel = first; channel < shape.head_dim; channel += step) {
        store_float(out.data, dtype, out.offset(0, row, head) + channel * out.channel_stride, 0);
      }
      if (first == 0) store_lse(lse.offset(0, row, head), -kInfinity);
    }
    for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      const ListWriter list = chosen.writer(kv_head, row);
      for (int at = first; at < chosen.count; at += step) list.set(at, -1);
    }
  }
};

void run_cuda(const Context& context, const AttendParams& params);
void run_cuda(const Context& context, const PrepareParams& params);
// On a GPU, attends anew with each row whose output holds NaN. Without `saw_nan` it reads them all.
// Several branches are NSA's.
void repair_rows(const Context& context, std::span<const AttendParams> branches);
template <Isa>
void run_cpu(const AttendParams& params);
template <Isa>
void run_cpu(const PrepareParams& params);

}  // namespace skiptile::topk
