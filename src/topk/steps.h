// What the public calls share: their workspace, and the parameters of each step.
#pragma once

#include "topk/attend/attend.h"
#include "topk/attend/masked.h"
#include "topk/select/select.h"

namespace skiptile::topk {

// What a call does, and so what it keeps in its workspace.
struct Steps {
  bool compress = false;
  bool select = false;
  bool attend = false;
  bool branches = false;  // NSA's
};

inline constexpr Steps kSelect{.select = true};
inline constexpr Steps kAttend{.attend = true};
inline constexpr Steps kBoth{.select = true, .attend = true};

// Without a base it only measures.
struct Scratch {
  CompressedKeys compressed;  // the keys only where the call compresses
  SelectPlan select_plan;
  float* scores = nullptr;
  Tensor coarse_keys;
  float* sums = nullptr;  // of NSA's first branch, on a GPU
  float* partials = nullptr;
  int* bad_pages = nullptr;
  Tensor blocks;
  engine::Segment* segments = nullptr;
  int* next_job = nullptr;
  int* saw_nan = nullptr;
  size_t bytes = 0;

  Scratch(const Problem& problem, const Config& config, Steps steps, Device device,
          void* base = nullptr);
};

// For a call that chooses by compressed keys. If it attends too, dense_len applies.
void bind_rule(const Checker& check, const Config& config, Steps steps, Problem& problem);

Outputs check_outputs(const Checker& check, const Tensor& q, const Tensor& out,
                      const std::optional<Tensor>& lse);

// For lists that a call writes.
void check_chosen(const Checker& check, const Tensor& blocks, std::initializer_list<int64_t> shape);
// On the CPU, that the offsets give each sequence all its compressed keys.
void check_offsets(const Checker& check, const SelectParams& params);

// The caller's lists, with one for each kv head.
Tensor check_lists(const Checker& check, const Problem& problem, const Tensor& blocks);
// Their values, on the CPU.
void check_entries(const Checker& check, const AttendParams& params);

// `compressed` has a batch dimension.
SelectParams select_params(const Problem& problem, const Config& config, const Scratch& scratch,
                           const Tensor& blocks, const Tensor& compressed);
AttendParams attend_params(const Checker& check, const Problem& problem, const Outputs& outputs,
                           const Scratch& scratch, const Tensor& blocks);

// A bound on the queries before position `end` in one sequence of a packed batch; 0 if the engine
// should not take them.
int count_engine_queries(const Problem& problem, int64_t end);
// For those queries, causal, on the segments that PrepareParams lists.
engine::EngineCall engine_call(const Problem& problem, const Outputs& outputs,
                               const Scratch& scratch, int64_t end);
// Whether a masked pass can take such a call, and has enough of it to fill a GPU.
bool is_worth_masking(const Context& context, const engine::EngineCall& call);
void run_masked_pass(const Context& context, const MaskedParams& params);

void keep_nan_from_neighbours(const Context& context, std::span<const AttendParams> branches);

}  // namespace skiptile::topk
