#include "skiptile/adaptive.h"

#include "adaptive/attend/rounding.h"
#include "adaptive/sample/samples.h"
#include "core/backend.h"

namespace skiptile::adaptive {
namespace {

constexpr const char* kOperation = "adaptive.attention";
constexpr float kDefaultTolerance = 0.05F;
constexpr int kLeastKeys = 2048;
// Below these, the probes and the regrouping cost more than a tolerance is likely to save.
constexpr int kLeastKeysForTolerance = 8192;
constexpr int kLeastQueriesForTolerance = 2048;
constexpr int kLeastGpuKeysForTolerance = 12288;
constexpr double kLeastGpuFlopsForTolerance = 5e11;
constexpr int64_t kMostCausalRanks = 96 << 20;  // which keeps the workspace under 1 GiB
constexpr int kLeastChunkTiles = 2 * kLeastQueriesForTolerance / kTileQueries;

namespace exact = skiptile::attention;

void check_share(const Checker& check, const char* name, std::optional<float> share) {
  if (share && !(*share > 0 && *share <= 1)) {
    check.fail(name, " is ", real_text(*share), ", but must be above 0 and at most 1");
  }
}

Shape check_shapes(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                   const Options& options) {
  exact::check_batched(check, q, k);
  exact::check_keys(check, q, {"k", k}, {"v", v}, 4);
  check.require(!options.tolerance || !options.density,
                "tolerance and density are both given, but each decides the other");
  check_share(check, "tolerance", options.tolerance);
  check_share(check, "density", options.density);
  return exact::bind_inputs(check, q, k, v, options.scale).shape;
}

float tolerance_of(const Options& options) {
  return options.density ? 0 : options.tolerance.value_or(kDefaultTolerance);
}

// The real keys from which choosing pays.
int least_keys(const Tensor& q, const Shape& shape, const Options& options) {
  constexpr int kNever = kMaxInt32;
  if (shape.empty()) return kNever;
  if (options.density) return *options.density < 1 ? kLeastKeys : kNever;
  if (shape.queries < kLeastQueriesForTolerance || tolerance_of(options) <= rounding_of(q.dtype))
    return kNever;
  if (!q.device.is_cuda()) return kLeastKeysForTolerance;
  const double key_flops = 2.0 * shape.heads * shape.queries * (shape.head_dim + shape.value_dim);
  // A causal call sees about half of its keys, and its samples cost more than regrouping.
  const double keys = kLeastGpuFlopsForTolerance / key_flops * (options.causal ? 4 : 1);
  return greater(kLeastGpuKeysForTolerance, static_cast<int>(keys));
}

// A call that is too short to choose is too short to measure its rounding against a tolerance.
Precision precision_when_dense(const Options& options) {
  return options.density ? options.precision : Precision::kDefault;
}

Tensor entry_of(const Tensor& tensor, int batch) { return tensor.slice(0, batch, batch + 1); }

// The table of a causal call's ranks would grow with the square of its length, so its queries go in
// even chunks, each with a budget of its own.
Pieces chunks_of(const Shape& shape, const Options& options) {
  if (!options.causal) return {shape.queries, shape.queries};
  const int64_t fit = kMostCausalRanks / Slab::logs_per_tile(shape);
  const int tiles = ceil_div(shape.queries, kTileQueries);
  const auto most = static_cast<int>(clamped<int64_t>(fit, kLeastChunkTiles, kMostTiles));
  const int chunks = ceil_div(tiles, most);
  return {shape.queries, ceil_div(tiles, chunks) * kTileQueries};
}

// With what decides the workspace.
Request request_for(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                    Interval queries, const Options& options) {
  const auto later_queries = static_cast<int>(q.size(1) - queries.end);
  const auto keys = greater<int64_t>(k.size(1) - later_queries, 0);
  Request request{.q = q.slice(1, queries.begin, queries.end),
                  .k = k.slice(1, 0, keys),
                  .v = v.slice(1, 0, keys)};
  Task& task =
      request.task = {exact::bind_inputs(check, request.q, request.k, request.v, options.scale)};
  task.causal = options.causal;
  task.is_first_chunk = queries.begin == 0;
  task.later_queries = later_queries;
  task.density = options.density.value_or(0);
  task.tolerance = tolerance_of(options);
  task.quantises = options.precision == Precision::kInt8;
  return request;
}

Request whole_entry(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                    int batch, const Options& options) {
  return request_for(check, entry_of(q, batch), entry_of(k, batch), entry_of(v, batch),
                     {0, static_cast<int>(q.size(1))}, options);
}

size_t bytes_for(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                 const Shape& shape, const Options& options) {
  if (shape.keys < least_keys(q, shape, options)) {
    if (precision_when_dense(options) == Precision::kDefault) return exact::workspace_bytes(q, k);
    const size_t bytes = exact::workspace_bytes(q, k) + exact::int8_workspace_bytes(q, k, v);
    return shape.empty()
               ? bytes
               : greater(bytes, rounding_workspace_bytes(whole_entry(check, q, k, v, 0, options)));
  }
  const Pieces chunks = chunks_of(shape, options);
  size_t bytes = 0;
  for (int chunk = 0; chunk < chunks.count(); ++chunk) {
    const Request request =
        request_for(check, entry_of(q, 0), entry_of(k, 0), entry_of(v, 0), chunks[chunk], options);
    bytes = greater(
        bytes, q.device.is_cuda() ? gpu_workspace_bytes(request) : cpu_workspace_bytes(request));
  }
  return bytes;
}

void check_mask(const Checker& check, const Shape& shape, const std::optional<Tensor>& mask) {
  if (!mask) return;
  check.tensor({"mask", mask}, 4);
  check.dtype({"mask", mask}, kBoolOnly);
  check.shaped({"mask", mask}, {mask->size(0) == 1 ? 1 : shape.batch, 1, 1, shape.keys});
}

void check_choice(const Checker& check, const Shape& shape, bool causal, const Choice& choice) {
  const Pieces tiles = causal ? Pieces{shape.queries, kTileQueries} : tiles_of(shape.queries);
  const auto require = [&](const Tensor& tensor, DType dtype, std::initializer_list<int64_t> size) {
    check.shaped({"choice", tensor}, size);
    check.dtype({"choice", tensor}, {&dtype, 1});
  };
  require(choice.query_order, DType::kInt32, {shape.batch, shape.heads, shape.queries});
  require(choice.key_order, DType::kInt32, {shape.batch, shape.kv_heads, shape.keys});
  require(choice.taken, DType::kBool,
          {shape.batch, shape.heads, tiles.count(), ceil_div(shape.keys, kBlockKeys)});
}

float* element_of(const Tensor& vector, int index) {
  return static_cast<float*>(entry_of(vector, index).data);
}

void report_exact(const Context& context, const Report& report) {
  if (context.device.is_cuda()) {
    const gpu::DeviceGuard guard(context.device);
#if SKIPTILE_WITH_CUDA
    report_exact_on_gpu(context, report);
#endif
    return;
  }
  for (int batch = 0; batch < report.density.size(0); ++batch) {
    *element_of(report.density, batch) = 1;
    *element_of(report.error, batch) = 0;
  }
}

// Fills in the optional tensors.
void add_options(Request& request, const Options& options, int batch) {
  Task& task = request.task;
  task.batch = batch;
  request.dense = {
      .causal = options.causal, .key_lengths = options.key_lengths, .scale = options.scale};
  if (options.mask) {
    const Tensor mask = entry_of(*options.mask, options.mask->size(0) == 1 ? 0 : batch);
    request.dense.mask = mask.slice(3, 0, task.shape.keys);
    task.mask = IndexView(mask.transposed(0, 3));
  }
  if (options.report) {
    task.reported_density = element_of(options.report->density, batch);
    task.reported_error = element_of(options.report->error, batch);
  }
}

void attend_densely(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                    const Tensor& out, Workspace workspace, const Options& options) {
  const Context& context = check.context();
  const Precision precision = precision_when_dense(options);
  exact::dense(context, q, k, v, out, workspace,
               {.causal = options.causal,
                .key_lengths = options.key_lengths,
                .scale = options.scale,
                .mask = options.mask,
                .precision = precision});
  if (!options.report) return;
  report_exact(context, *options.report);
  if (precision == Precision::kDefault || out.elements() == 0) return;
  for (int batch = 0; batch < q.size(0); ++batch) {
    Request request = whole_entry(check, q, k, v, batch, options);
    add_options(request, options, batch);
    if (options.key_lengths) request.dense.key_lengths = entry_of(*options.key_lengths, batch);
    measure_rounding(context, request, request.dense, workspace, request.task.reported_error);
  }
}

void attend_chunk(const Context& context, const Request& request, Totals& totals) {
  if (!context.device.is_cuda()) return attend_on_cpu(context, request, totals);
  const gpu::DeviceGuard guard(context.device);  // throws in a CPU-only build
#if SKIPTILE_WITH_CUDA
  attend_on_gpu(context, request);
#endif
}

}  // namespace

size_t workspace_bytes(const Tensor& q, const Tensor& k, const Tensor& v, const Options& options) {
  const Context context{q.device};
  const Checker check(kOperation, context);
  return bytes_for(check, q, k, v, check_shapes(check, q, k, v, options), options);
}

void attend_and_show(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                     const Tensor& out, Workspace workspace, const Options& options,
                     const std::optional<Choice>& choice) {
  const Checker check(kOperation, context);
  const Shape shape = check_shapes(check, q, k, v, options);
  const Argument key_lengths("key_lengths", options.key_lengths);
  const exact::Lengths lengths = exact::check_lengths(check, key_lengths, shape.batch, shape.keys,
                                                      "key_lengths[{}] is {}, but k has {} tokens");
  check_mask(check, shape, options.mask);
  check.shaped({"out", out}, {shape.batch, shape.queries, shape.heads, shape.value_dim});
  check.same_dtype({"out", out}, {"q", q});
  const std::optional<Tensor> absent;
  const auto report = [&](const char* name, Tensor Report::*part) {
    const Argument argument =
        options.report ? Argument(name, *options.report.*part) : Argument(name, absent);
    check.shaped(argument, {shape.batch});
    check.dtype(argument, kFloat32Only);
    return argument;
  };
  const Tensor scratch = check.workspace(workspace, bytes_for(check, q, k, v, shape, options));
  check.disjoint({{"out", out},
                  {"workspace", scratch},
                  report("report.density", &Report::density),
                  report("report.error", &Report::error)},
                 {{"q", q}, {"k", k}, {"v", v}, key_lengths, {"mask", options.mask}});
  if (choice) check_choice(check, shape, options.causal, *choice);

  if (shape.keys < least_keys(q, shape, options)) {
    return attend_densely(check, q, k, v, out, workspace, options);
  }
  const Pieces chunks = chunks_of(shape, options);
  for (int batch = 0; batch < shape.batch; ++batch) {
    Totals totals{};
    for (int chunk = 0; chunk < chunks.count(); ++chunk) {
      const auto [begin, end] = chunks[chunk];
      Request request = request_for(check, entry_of(q, batch), entry_of(k, batch),
                                    entry_of(v, batch), {begin, end}, options);
      request.out = entry_of(out, batch).slice(1, begin, end);
      request.workspace = workspace;
      request.task.out = Heads(request.out);
      request.task.lengths = lengths;
      request.task.least_keys = least_keys(q, request.task.shape, options);
      add_options(request, options, batch);
      if (choice) {
        request.choice = {
            entry_of(choice->query_order, batch), entry_of(choice->key_order, batch),
            entry_of(choice->taken, batch).slice(2, begin / kTileQueries, choice->taken.size(2))};
      }
      attend_chunk(context, request, totals);
    }
  }
}

void attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
               const Tensor& out, Workspace workspace, const Options& options) {
  attend_and_show(context, q, k, v, out, workspace, options, std::nullopt);
}

}  // namespace skiptile::adaptive
