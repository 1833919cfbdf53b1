// The engine attends to the picks as to small pages.
#include "adaptive/sketch/picks.h"
#include "attention/call.h"
#include "core/backend.h"
#include "core/cutter.h"

namespace skiptile::adaptive {
namespace {

constexpr const char* kOperation = "adaptive.decode";

void bind_mask(const Checker& check, const std::optional<Tensor>& mask, PickParams& params) {
  if (!mask) return;
  check.tensor({"mask", mask}, 4);
  check.dtype({"mask", mask}, kBoolOnly);
  check.shaped({"mask", mask}, {mask->size(0) == 1 ? 1 : params.shape.batch, 1, 1, mask->size(3)});
  check.in_range("the number of keys of mask", mask->size(3), params.shape.batch > 0 ? 1 : 0);
  params.mask = IndexView(*mask);
  if (mask->size(0) == 1) params.mask.strides[0] = 0;
  params.mask_keys = static_cast<int>(mask->size(3));
}

// A few waves of an H100, in which each warp has enough runs to pay for its start.
int parts_for(const PickParams& params) {
  constexpr int kBlocks = 16 * 132;
  constexpr int kLeastWarpRuns = 8;
  const int64_t blocks = int64_t{params.units()} * ceil_div(params.rows(), kScoreRows);
  const int runs = params.paging.capacity / kSketchKeys;
  const int most = greater(runs / (kScoreWarps * kLeastWarpRuns), lesser(runs / kScoreWarps, 16));
  return static_cast<int>(clamped<int64_t>(kBlocks / blocks, 1, greater(most, 1)));
}

PickParams bind(const Checker& check, const Tensor& q, const PagedCache& cache,
                const Tensor& page_table, const Tensor& lengths, const DecodeOptions& options) {
  attention::check_queries(check, q);
  check.in_range("the number of new tokens", q.size(1), 0, kMostNewTokens);
  attention::check_pages(check, q, {"cache.k", cache.k}, {"cache.v", cache.v});
  check.in_range("keys", options.keys, 1, INT64_MAX);
  PickParams params{attention::bind_inputs(check, q, cache.k, cache.v, options.scale),
                    SketchView(check, cache),
                    Paging(check, cache.k, page_table, lengths, 1, attention::kMaxTokens)};
  check.shaped({"page_table", page_table}, {params.shape.batch, page_table.size(1)});
  params.k_scale = {check, {"k_scale", options.k_scale}, {"cache.k", cache.k}};
  params.v_scale = {check, {"v_scale", options.v_scale}, {"cache.v", cache.v}};
  bind_mask(check, options.mask, params);
  const auto keys = static_cast<int>(lesser<int64_t>(options.keys, params.paging.capacity));
  params.pick_count = lesser(greater(ceil_div(keys, kPickKeys), kLeastPicks), params.candidates());
  check.in_range("batch times kv heads times keys / 16",
                 int64_t{params.units()} * params.pick_count, 0);
  if (!params.shape.empty()) params.parts = parts_for(params);
  return params;
}

attention::SequenceMask extent_of(const PickParams& params) {
  return {params.shape.batch, params.shape.queries, params.pick_count * kPickKeys};
}

struct Layout {
  size_t bytes;
  Workspace for_engine;
};

Layout lay_out(Device device, PickParams& params, void* memory) {
  Cutter cut(memory);
  const size_t engine_bytes =
      attention::WorkspacePlan(device, params.shape, extent_of(params), false).bytes;
  char* for_engine = nullptr;
  cut(for_engine, static_cast<int64_t>(engine_bytes));
  if (!params.shape.empty()) {
    const int64_t units = params.units();
    const int64_t scored = params.picks_all(params.paging.capacity) ? 0 : units;
    cut(params.logs, scored * params.candidates() * params.padded_rows());
    cut(params.sums, scored * params.padded_rows() * params.parts * kScoreWarps);
    cut(params.scores, scored * params.candidates());
    cut(params.picks, units * params.pick_count);
    cut(params.picked_lengths, params.shape.batch);
    const int64_t masked = params.mask.present() ? params.shape.all_heads() : 0;
    cut(params.picked_mask, masked * params.pick_count * kPickKeys);
  }
  return {cut.bytes(), {for_engine, engine_bytes}};
}

void point_at_picks(attention::Call& call, const PickParams& params) {
  const int keys = params.pick_count * kPickKeys;
  attention::SequenceMask& sequences = call.sequences();
  sequences.longest_keys = sequences.key_lengths.limit = keys;
  sequences.key_lengths.values =
      IndexView(Tensor::strided(params.picked_lengths, DType::kInt32, {params.shape.batch}, {1}));
  attention::EngineCall& engine = call.engine();
  engine.k_scale = params.k_scale;
  engine.v_scale = params.v_scale;
  engine.paging = params.paging;
  engine.paging.page_size = Divisor(kPickKeys);
  engine.picks = params.picks;
  engine.pick_count = params.pick_count;
  if (!params.mask.present()) return;
  engine.edits.mask.elements =
      IndexView(Tensor::strided(params.picked_mask, DType::kBool, {1, 1, 1, 1},
                                {int64_t{params.shape.heads} * keys, keys, 0, 1}));
}

}  // namespace

size_t decode_workspace_bytes(const Tensor& q, const PagedCache& cache, const Tensor& page_table,
                              const Tensor& lengths, const DecodeOptions& options) {
  const Context context{q.device};
  PickParams params = bind({kOperation, context}, q, cache, page_table, lengths, options);
  return lay_out(q.device, params, nullptr).bytes;
}

void decode(const Context& context, const Tensor& q, const PagedCache& cache,
            const Tensor& page_table, const Tensor& lengths, const Tensor& out, Workspace workspace,
            const DecodeOptions& options) {
  const Checker check(kOperation, context);
  PickParams params = bind(check, q, cache, page_table, lengths, options);
  const attention::Shape& shape = params.shape;
  check.shaped({"out", out}, {shape.batch, shape.queries, shape.heads, shape.value_dim});
  check.same_dtype({"out", out}, {"q", q});
  check.shaped({"lse", options.lse}, {shape.batch, shape.heads, shape.queries});
  check.dtype({"lse", options.lse}, kFloat32Only);
  const Layout layout = lay_out(context.device, params, workspace.data);
  const Tensor scratch = check.workspace(workspace, layout.bytes);
  check.disjoint({{"out", out}, {"lse", options.lse}, {"workspace", scratch}},
                 {{"q", q},
                  {"cache.k", cache.k},
                  {"cache.v", cache.v},
                  {"cache.sketch", cache.sketch},
                  {"page_table", page_table},
                  {"lengths", lengths},
                  {"mask", options.mask},
                  {"k_scale", options.k_scale},
                  {"v_scale", options.v_scale}});
  if (shape.empty()) return;
  for (int sequence = 0; sequence < shape.batch && !context.device.is_cuda(); ++sequence) {
    params.paging.pages_are_good(sequence, params.paging.length(sequence), 0, 1);
  }
  run(context, params);

  const attention::DenseOptions causal{.causal = true, .scale = options.scale, .lse = options.lse};
  attention::Call call(check, q, cache.k, cache.v, causal);
  point_at_picks(call, params);
  call.run_into(out, layout.for_engine, {});
}

}  // namespace skiptile::adaptive
