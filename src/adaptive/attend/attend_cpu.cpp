// Attends with one softmax to the chosen blocks and to any summaries of the rest.
#include "adaptive/steps_cpu.h"
#include "attention/forward/cpu_blocks.h"
#include "attention/forward/cpu_work.h"
#include "attention/quantize/quantize_cpu.h"
#include "core/paging.h"

namespace skiptile::adaptive {
inline namespace SKIPTILE_ISA {
namespace {

constexpr int kJobRows = 192;  // whole blocks of every kind

// Some regrouped queries of one head, and the blocks that they take.
struct Job {
  int head;
  int count = 0;
  int rows[kJobRows];
  const Rank* ranks = nullptr;  // null takes every block
  Rank threshold = 0;

  bool takes(int block) const { return ranks == nullptr || ranks[block] >= threshold; }
};

// The engine's view of the keys that blocks count in, and of their summaries.
attention::EngineParams placed_inputs(const Entry& entry) {
  attention::EngineParams params{{entry}};
  params.k = entry.placed_keys();
  params.v = entry.placed_values();
  params.shape.keys = entry.causal ? entry.sight.keys : entry.summary_row(entry.runs().count());
  params.mask.sequences.key_lengths.limit = params.shape.keys;
  params.out = entry.out;
  return params;
}

void quantise(const Entry& entry, attention::EngineParams& params) {
  params.quantised = entry.quantised;
  if (entry.causal) {
    params.mask.sequences.part = attention::KeyPart::kFar;
    params.edits.mask = entry.key_mask();
    params.near_lse = entry.near_lse;
  }
  attention::measure_channels(params);
  attention::round_keys(params);
}

// Calls keep(index among the job's rows, output). Out of line, so that a thread's stack holds the
// buffers of one kind of block only.
template <class Block, class Keep>
[[gnu::noinline]] void attend_job(const Entry& entry, const attention::EngineParams& placed,
                                  const Job& job, const Keep& keep) {
  using Keys = typename Block::Keys;
  static_assert(kJobRows % Block::kRows == 0);
  Block blocks[kJobRows / Block::kRows];
  const std::span used(blocks, ceil_div(job.count, Block::kRows));
  for (int first = 0; Block & block : used) {
    attention::start_block(block, placed, 0, entry.shape.kv_head(job.head), [&](int row) {
      return first + row < job.count ? entry.query_place(job.head, job.rows[first + row])
                                     : attention::RowPlace{};
    });
    first += Block::kRows;
  }

  const bool adds_near_keys = placed.near_lse != nullptr;
  cpu::Column<int, kJobRows / cpu::kLanes> last_keys;
  for (int row = 0; row < kJobRows; ++row) {
    last_keys.lanes[row] = job.rows[lesser(row, job.count - 1)] + entry.sight.shift -
                           (adds_near_keys ? attention::kNearKeys : 0);
  }

  Keys keys;
  const auto attend_rows = [&](bool summaries, const auto& edit) {
    int rows[Keys::kCapacity];
    int count = 0;
    const auto flush = [&] {
      keys.load(placed, placed.k, placed.v, entry.shape.kv_head(job.head), count, [&](int at) {
        return Paging::Slot{0, rows[at]};
      });
      for (int first = 0; Block & block : used) {
        const auto sees = [&](int key, int part) {
          return rows[key] <= last_keys[first / cpu::kLanes + part];
        };
        if (rows[count - 1] <= last_keys.lanes[first]) {
          block.attend(keys, attention::AllSeen{}, false, edit);
        } else if (rows[0] <= last_keys.lanes[first + Block::kRows - 1]) {
          block.attend(keys, sees, !keys.values_are_finite(entry.shape.value_dim));
        }
        first += Block::kRows;
      }
      count = 0;
    };
    for (int block = adds_near_keys ? attention::kLeadKeys / kBlockKeys : 0;
         block < entry.sight.blocks_for(job.rows[job.count - 1]); ++block) {
      if (job.takes(block) == summaries) continue;
      const int first = summaries ? entry.summary_row(block * kBlockRuns) : block * kBlockKeys;
      for (uint64_t left = summaries ? Sight::lowest(kBlockRuns) : entry.sight.in_block(block);
           left != 0; left &= left - 1) {
        rows[count++] = first + __builtin_ctzll(left);
        if (count == Keys::kCapacity) flush();
      }
    }
    if (count != 0) flush();
  };
  attend_rows(false, attention::Unedited{});
  const float bias = std::log2(float{kRunKeys}) / entry.log2_scale;
  if (!entry.causal) {
    attend_rows(true,
                [bias](int /*key*/, int /*part*/, cpu::Floats logits) { return logits + bias; });
  }

  for (int row = 0; row < job.count; ++row) {
    float sums[kMaxHeadDim];
    attention::LogSum weights = blocks[row / Block::kRows].read(row % Block::kRows, sums);
    if (adds_near_keys)
      attention::add_near_keys(placed, 0, {job.rows[row], job.head}, sums, weights);
    const float factor = weights.normaliser();
    for (int at = 0; at < entry.shape.value_dim; ++at) sums[at] *= factor;
    keep(row, sums);
  }
}

template <class Keep>
void attend(const Entry& entry, const attention::EngineParams& placed, Isa isa, const Job& job,
            const Keep& keep) {
  if (placed.quantised.present())
    return attend_job<attention::QuantisedBlock>(entry, placed, job, keep);
  attention::with_block_type(entry.dtype, isa, [&]<class Block>(std::type_identity<Block>) {
    attend_job<Block>(entry, placed, job, keep);
  });
}

int64_t job_cost(const Entry& entry) { return int64_t{entry.real_count} * kTileQueries * 4; }

}  // namespace

void attend_tiles(const Entry& entry, Rank threshold) {
  const Pieces pieces{entry.shape.queries, kTileQueries};
  const Heads& out = entry.out;
  attention::EngineParams placed = placed_inputs(entry);
  if (entry.quantises) quantise(entry, placed);
  const Isa isa = active_isa();
  for_pairs(entry.shape.heads, pieces.count(), job_cost(entry), [&](int head, int piece) {
    const auto [begin, end] = pieces[piece];
    Job job{.head = head,
            .ranks = entry.ranks_of(head, begin / entry.tiles().size),
            .threshold = threshold};
    for (int row = begin; row < end; ++row) job.rows[job.count++] = row;
    attend(entry, placed, isa, job, [&](int at, const float* result) {
      const int token = entry.token_of(head, job.rows[at]);
      cpu::write_floats(result, entry.shape.value_dim, out.data, entry.dtype,
                        out.offset(0, token, head), out.channel_stride);
    });
  });
}

ErrorSums measure_error(const Entry& entry) {
  const Shape& shape = entry.shape;
  const Pieces pieces{report_probes(shape.queries), kTileQueries};
  const attention::EngineParams placed = placed_inputs(entry);
  const Isa isa = active_isa();
  for_pairs(shape.heads, pieces.count(), job_cost(entry), [&](int head, int piece) {
    const Interval probes = pieces[piece];
    Job job{.head = head};
    for (int probe = probes.begin; probe < probes.end; ++probe) {
      job.rows[job.count++] = report_row(shape.queries, head, probe);
    }
    attend(entry, placed, isa, job, [&](int at, const float* exact) {
      Probe& probe = entry.probes_of(head)[probes.begin + at] = {};
      if (!is_finite(exact, shape.value_dim)) return;
      float result[kMaxHeadDim];
      read_row(entry, entry.out, entry.token_of(head, job.rows[at]), head, shape.value_dim, result);
      for (int channel = 0; channel < shape.value_dim; ++channel) {
        const double wanted = exact[channel];
        probe.squared_norm += wanted * wanted;
        probe.squared_errors[0] += (result[channel] - wanted) * (result[channel] - wanted);
      }
    });
  });
  ErrorSums sums{};
  for (int head = 0; head < shape.heads; ++head) {
    for (const Probe& probe : std::span(entry.probes_of(head), pieces.total)) {
      sums += ErrorSums::of(probe.squared_norm, probe.squared_errors[0]);
    }
  }
  return sums;
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::adaptive
