// A packed or a paged batch, as the selection and attention kernels see both.
#pragma once

#include "attention/inputs.h"
#include "topk/batches.h"
#include "topk/config.h"

namespace skiptile::topk {

namespace engine = skiptile::attention;
using engine::Heads;
using engine::RowPlace;

inline constexpr int kMaxGroup = 64;
inline constexpr int kMaxTunedHeadDim = 128;  // wider heads take other kernels on a GPU
inline constexpr int kMaxTopk = 512;
inline constexpr int kMaxListed = kMaxTopk + 1;  // with an indexer's unfinished run
inline constexpr int kPieceKeys = 32;            // blocks are walked in pieces of this many keys

// Neighbouring queries of one sequence. Rows number the queries of the whole batch.
struct QueryTile {
  int sequence = 0;
  int first_row = 0;
  int rows = 0;
  int first_position = 0;  // negative in a padding slot
  int k_length = 0;
  int64_t k_begin = 0;

  SKIPTILE_HD int last_position() const { return first_position + rows - 1; }
};

// In a paged batch, the batch dimension of k and v counts pages.
struct Problem : engine::Inputs {
  BlockRules rules;
  bool paged = false;
  SequenceTable sequences;
  Paging paging;
  int rows = 0;
  int group = 1;
  int longest_q = 0;
  int longest_k = 0;
  bool host_knows_lengths = false;  // so that it may call tile()
  int first_position = 0;           // earlier queries are left to the engine
  int dense_len = 0;
  Indexer indexer = Indexer::kNone;
  IndexView key_mask;  // [batch or 1, keys]
  IndexView offsets;   // of each packed sequence's compressed keys
  int64_t compressed_rows = 0;
  FaultSite bad_offsets;

  // Tiles are found by their slot, with no table: a packed sequence's tiles start at slot
  // first_row / tile_rows + its index, which leaves at most one slot empty for each sequence.
  SKIPTILE_HD int slots(int tile_rows) const {
    if (paged) return shape.batch * ceil_div(shape.queries, tile_rows);
    return ceil_div(rows, tile_rows) + sequences.count() - (sequences.count() == 1 ? 1 : 0);
  }

  // A tile with no rows for an empty slot.
  SKIPTILE_HD QueryTile tile(int slot, int tile_rows) const {
    int index = 0;
    int skipped = 0;
    Sequence found;
    if (paged) {
      const int tiles = ceil_div(shape.queries, tile_rows);
      index = slot / tiles;
      skipped = slot % tiles * tile_rows;
      found = {index * shape.queries, shape.queries, 0, paging.length(index)};
    } else if (sequences.count() > 0) {
      const auto first_slot = [&](int at) { return sequences.first_row(at) / tile_rows + at; };
      for (int high = sequences.count(); high - index > 1;) {
        const int middle = (index + high) / 2;
        (first_slot(middle) <= slot ? index : high) = middle;
      }
      found = sequences[index];
      const int64_t before = int64_t{slot - first_slot(index)} * tile_rows;
      if (before < 0 || before >= found.q_length) return {};
      skipped = static_cast<int>(before);
    }
    const int first_row = found.q_begin + skipped;
    return {index,
            first_row,
            lesser(tile_rows, found.q_length - skipped),
            found.position(first_row),
            found.k_length,
            found.k_begin};
  }

  // A tile with no rows, for what a sequence's keys need.
  SKIPTILE_HD QueryTile keys_of(int sequence) const {
    if (paged) return {.sequence = sequence, .k_length = paging.length(sequence)};
    const Sequence found = sequences[sequence];
    return {.sequence = sequence, .k_length = found.k_length, .k_begin = found.k_begin};
  }

  // Whether a query at that position is the sparse kernels' to answer.
  SKIPTILE_HD bool is_sparse(int position) const {
    return first_position == 0 || position >= first_position;
  }

  // Whether its sequence attends to every key, whatever the lists hold.
  SKIPTILE_HD bool is_short(const QueryTile& tile) const { return tile.k_length < dense_len; }

  SKIPTILE_HD bool is_real(const QueryTile& tile, int position) const {
    return !key_mask.present() || key_mask(paged ? tile.sequence : 0, tile.k_begin + position) != 0;
  }

  // In q or out. `token` counts from the tile's first.
  SKIPTILE_HD int64_t query_offset(const Heads& tensor, const QueryTile& tile, int token,
                                   int head) const {
    const int entry = paged ? tile.sequence : 0;
    return tensor.offset(entry, tile.first_row - entry * shape.queries + token, head);
  }

  // In k or v.
  SKIPTILE_HD RowPlace key_place(const Heads& tensor, const QueryTile& tile, int position,
                                 int kv_head) const {
    if (!paged) return {tensor.offset(0, tile.k_begin + position, kv_head), true};
    const auto [page, token] = paging.slot(tile.sequence, position);
    return {tensor.offset(page, token, kv_head), page >= 0};
  }

  // A packed sequence's first compressed key; or -1, after reporting it, if it lacks some. Without
  // offsets there is one for each token, or only one sequence.
  SKIPTILE_HD int64_t first_compressed(const QueryTile& tile) const {
    if (!offsets.present()) return tile.k_begin;
    const int64_t begin = offsets(tile.sequence);
    const int64_t end = offsets(tile.sequence + 1);
    const int needed = rules.windows_in(tile.k_length);
    if (0 <= begin && begin <= end && end <= compressed_rows && end - begin >= needed) return begin;
    bad_offsets.report(begin, end, needed, compressed_rows);
    return -1;
  }

  // In a tensor with a row for each window. A packed sequence's rows begin at `first`.
  SKIPTILE_HD RowPlace window_place(const Heads& tensor, int sequence, int64_t first, int window,
                                    int kv_head) const {
    if (!paged) return {tensor.offset(0, first + window, kv_head), true};
    const auto [page, token] =
        paging.slot(sequence, window * rules.stride.value() + rules.kernel - 1);
    return {tensor.offset(page, rules.stride.quotient(token), kv_head), page >= 0};
  }
};

// Writes one query's list. The address is worked out once, because on a GPU each store might alias
// what it was derived from.
struct ListWriter {
  char* first;
  int64_t stride;

  SKIPTILE_HD void set(int at, int block) const {
    *reinterpret_cast<int32_t*>(first + at * stride) = block;
  }
};

// int32 or int64 [kv_heads, rows, count].
struct BlockLists {
  IndexView entries;
  int count = 0;

  BlockLists() = default;
  explicit BlockLists(const Tensor& tensor)
      : entries(tensor), count(static_cast<int>(tensor.size(2))) {}

  // For lists that are int32.
  SKIPTILE_HD ListWriter writer(int kv_head, int row) const {
    return {const_cast<char*>(entries.address(kv_head, row)), entries.strides[2]};
  }
};

// Each checks its arguments, and on the CPU their values too.
Problem packed_problem(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                       const Config& config, const Options& options);
// `paging` is that of k, which has been checked with v.
Problem paged_problem(const Checker& check, const Tensor& q, Argument k, const Tensor& v,
                      const Paging& paging, const Config& config, std::optional<float> scale);
// For keys that need not be one for each token: `total_k` counts tokens, where it is known.
Problem packed_problem(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                       const Config& config, const Options& options,
                       std::optional<int64_t> total_k);

// Checks a paged call's q, and returns the least length that a sequence may have.
int64_t check_new_tokens(const Checker& check, const Tensor& q);

void bind_key_mask(const Checker& check, const std::optional<Tensor>& key_mask, Problem& problem);

}  // namespace skiptile::topk
