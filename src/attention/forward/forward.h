// The attention engine: for each tile of (token, head) rows, an online softmax over a list of key
// tiles.
#pragma once

#include "attention/plan/logit_edits.h"
#include "attention/plan/schedule.h"
#include "attention/quantize/store.h"
#include "core/grid_transpose.h"
#include "core/isa.h"
#include "core/paging.h"
#include "core/sequences.h"

namespace skiptile::attention {

// Of the workspace. It holds the counter from which Hopper's blocks draw their next job.
inline constexpr size_t kEngineBytes = 16;

// A row of a tile. Its token is -1 past the tile's end.
struct Row {
  int token;
  int head;
};

struct Sinks {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t stride = 0;

  SKIPTILE_HD float operator()(int head) const {
    return data == nullptr ? -kInfinity : load_float(data, dtype, head * stride);
  }
};

// Lets an earlier kernel decide whether a GPU does a call's work.
struct Gate {
  const uint32_t* word = nullptr;  // null is always open
  bool opens_on_zero = false;

  SKIPTILE_HD bool is_open() const { return word == nullptr || (*word == 0) == opens_on_zero; }
};

struct EngineParams : Inputs {
  Heads out;
  float* lse = nullptr;
  int64_t lse_strides[3] = {};
  Mask mask;
  LogitEdits edits;
  Sinks sinks;
  Paging paging;  // if it has a table, the first dimension of k and v counts pages
  // If given, [sequences][kv heads][pick_count]: where each page of a head's own keys begins.
  const Paging::Slot* picks = nullptr;
  int pick_count = 0;
  // For work in the placed order: k and v have been moved, q and out are reached through `order`.
  Heads placed_k;
  Heads placed_v;
  GridTranspose order;
  Schedule schedule;  // the back end makes it
  int* next_job = nullptr;
  float* partials = nullptr;
  int* saw_nan = nullptr;  // if given, a GPU sets it when an output is not finite
  Gate gate;
  QuantisedKeys quantised;
  // If given, [batch][heads][queries]: `out` holds the result over the near keys, and this its
  // log-sum-exp.
  const float* near_lse = nullptr;

  SKIPTILE_HD bool paged() const { return paging.table.present(); }
  SKIPTILE_HD const Heads& keys(const Work& work) const { return work.placed ? placed_k : k; }
  SKIPTILE_HD const Heads& values(const Work& work) const { return work.placed ? placed_v : v; }

  SKIPTILE_HD int sequence_count() const {
    return mask.sequences.packed ? mask.sequences.count : shape.batch;
  }
  SKIPTILE_HD const HeadChannels& channels_of(int sequence, int kv_head) const {
    return quantised.channels[int64_t{sequence} * shape.kv_heads + kv_head];
  }
  // The quantised block that begins at `key`.
  SKIPTILE_HD uint8_t* block_at(int sequence, bool placed, int kv_head, int key) const {
    const bool packed = mask.sequences.packed;
    const int64_t head = quantised.head_index(shape, packed ? 0 : sequence, placed, kv_head);
    return quantised.block(head, key / kBlockKeys + (packed ? kSequenceBlocks * sequence : 0));
  }
  SKIPTILE_HD const uint8_t* block_at(const Work& work, int key) const {
    return block_at(work.sequence, work.placed, work.kv_head, key);
  }

  SKIPTILE_HD bool adds_near_keys(const Work& work) const {
    return near_lse != nullptr && (work.partial < 0 || work.partial % schedule.splits == 0);
  }
  SKIPTILE_HD LogSum near_weights(int batch, Row row) const {
    if (row.token < 0) return LogSum::empty();
    const float lse =
        near_lse[(int64_t{batch} * shape.heads + row.head) * shape.queries + row.token];
    return LogSum::of_log(quick_quotient(lse, log2_scale * kLn2));
  }

  // A job without queries has nothing else set.
  SKIPTILE_HD void plan(int job, Work& work) const {
    const int partial = job - schedule.whole;
    const int index = partial < 0 ? job : schedule.whole + partial / schedule.splits;
    mask.plan(shape, schedule.tile, index, work);
    work.partial = greater(partial, -1);
    if (partial < 0 || work.queries.size() <= 0) return;
    work.keep_split(partial % schedule.splits, schedule.splits, schedule.tile.keys);
  }

  SKIPTILE_HD int row_count(const Work& work) const {
    return work.queries.size() * schedule.tile.heads.value();
  }

  // Where a row of a tile stands in q and out.
  SKIPTILE_HD Row row_of(const Work& work, int row) const {
    const auto [query, head] = schedule.tile.heads.divide(row);
    const int token = work.queries.begin + query;
    if (token >= work.queries.end) return {-1, work.head};
    return {work.placed ? order.original(token) : token, work.head + head};
  }

  // Where a key stands in the first two dimensions of k and v.
  SKIPTILE_HD Paging::Slot slot_of(const Work& work, int key) const {
    return paged() ? paged_slot(work, key) : Paging::Slot{work.batch, key};
  }
  SKIPTILE_HD Paging::Slot paged_slot(const Work& work, int key) const {
    if (picks == nullptr) return paging.slot(work.sequence, key);
    const auto [column, token] = paging.page_size.divide(key);
    const Paging::Slot pick =
        picks[(work.sequence * shape.kv_heads + work.kv_head) * pick_count + column];
    return {pick.page, pick.token + token};
  }

  // Stores the row's log-sum-exp if `stores`, and returns the factor for its sums.
  SKIPTILE_HD float end(const Work& work, Row row, LogSum sum, bool stores) const {
    const RowEnd result = end_row(sum, log2_scale, sinks(row.head));
    if (stores && row.token >= 0) store_lse(work.batch, row, result.lse);
    return result.factor;
  }

  SKIPTILE_HD void store_lse(int batch, Row row, float value) const {
    if (lse == nullptr) return;
    lse[batch * lse_strides[0] + row.head * lse_strides[1] + row.token * lse_strides[2]] = value;
  }

  SKIPTILE_HD float* partial_sums(int partial, int row) const {
    return partials + (int64_t{partial} * schedule.partial_rows + row) * shape.value_dim;
  }
  SKIPTILE_HD LogSum* partial_weights(int partial, int row) const {
    return reinterpret_cast<LogSum*>(partial_sums(schedule.partials(), 0)) +
           (partial * schedule.partial_rows + row);
  }
};

// What the back end needs besides, before the kernel runs.
struct EngineCall : EngineParams {
  size_t partial_bytes = 0;     // without any, no work is split
  bool finds_segments = false;  // from `sequences` if q is packed, and `paging` if there is one
  SequenceTable sequences;
  uint8_t* key_marks = nullptr;  // to be filled from a mask by key

  bool needs_preparing() const { return finds_segments || key_marks != nullptr; }
  ScheduleLimits limits() const {
    const KeyFormat format = quantised.present()               ? KeyFormat::kQuantised
                             : key_dtype == DType::kFloat8E4M3 ? KeyFormat::kFloat8
                                                               : KeyFormat::kOwn;
    // Only a single run can be split.
    return {mask.sequences.part == KeyPart::kNear ? 0 : partial_bytes,
            paged() ? paging.page_size.value() : 0, edits.scales, format};
  }
};

void run_cuda(const Context& context, const EngineCall& call);
template <Isa>
void run_cpu(const EngineCall& call);

}  // namespace skiptile::attention
