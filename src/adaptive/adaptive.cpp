#include "skiptile/adaptive.h"

#include <algorithm>

#include "adaptive/choice.h"
#include "adaptive/workspace.h"
#include "attention/plan/masks.h"
#include "core/backend.h"
#include "skiptile/attention.h"

namespace skiptile::adaptive {
namespace {

constexpr const char* kOperation = "adaptive.attention";
constexpr float kDefaultTolerance = 0.05F;
constexpr int kLeastKeys = 2048;
// Below these, the probes and the regrouping cost more than a tolerance is likely to save.
constexpr int kLeastKeysForTolerance = 8192;
constexpr int kLeastQueriesForTolerance = 2048;
constexpr DType kBoolOnly[] = {DType::kBool};

namespace exact = skiptile::attention;

void check_share(const Checker& check, const char* name, std::optional<float> share) {
  if (share && !(*share > 0 && *share <= 1)) {
    check.fail(name, " is ", real_text(*share), ", but must be above 0 and at most 1");
  }
}

Shape check_shapes(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                   const Options& options) {
  check.require(!check.context().device.is_cuda(), "q is on ", check.context().device,
                ", but this operation has only a CPU back end");
  exact::check_batched(check, q, k);
  exact::check_keys(check, q, {"k", k}, {"v", v}, 4);
  check.require(!options.tolerance || !options.density,
                "tolerance and density are both given, but each decides the other");
  check_share(check, "tolerance", options.tolerance);
  check_share(check, "density", options.density);
  return exact::bind_inputs(check, q, k, v, options.scale).shape;
}

bool is_worth_choosing(const Shape& shape, int keys, const Options& options) {
  if (shape.empty()) return false;
  if (options.density) return *options.density < 1 && keys >= kLeastKeys;
  return keys >= kLeastKeysForTolerance && shape.queries >= kLeastQueriesForTolerance;
}

Tensor entry_of(const Tensor& tensor, int batch) { return tensor.slice(0, batch, batch + 1); }

size_t bytes_for(const Tensor& q, const Tensor& k, const Shape& shape, const Options& options) {
  const size_t whole = exact::workspace_bytes(q, k);
  if (!is_worth_choosing(shape, shape.keys, options)) return whole;
  Buffers unused{};
  return greater(lay_out(shape, q.dtype, nullptr, unused),
                 exact::workspace_bytes(entry_of(q, 0), entry_of(k, 0)));
}

void check_mask(const Checker& check, const Shape& shape, const std::optional<Tensor>& mask) {
  if (!mask) return;
  check.tensor({"mask", mask}, 4);
  check.dtype({"mask", mask}, kBoolOnly);
  check.shaped({"mask", mask}, {mask->size(0) == 1 ? 1 : shape.batch, 1, 1, shape.keys});
}

void check_choice(const Checker& check, const Shape& shape, const Choice& choice) {
  const auto require = [&](const Tensor& tensor, DType dtype, std::initializer_list<int64_t> size) {
    check.shaped({"choice", tensor}, size);
    check.dtype({"choice", tensor}, {&dtype, 1});
  };
  require(choice.query_order, DType::kInt32, {shape.batch, shape.heads, shape.queries});
  require(choice.key_order, DType::kInt32, {shape.batch, shape.kv_heads, shape.keys});
  require(choice.taken, DType::kBool,
          {shape.batch, shape.heads, tiles_of(shape.queries).count(),
           ceil_div(shape.keys, kBlockKeys)});
}

template <class T>
T& element(const Tensor& tensor, std::initializer_list<int64_t> indices) {
  int64_t offset = 0;
  for (int dim = 0; const int64_t index : indices) offset += index * tensor.stride(dim++);
  return static_cast<T*>(tensor.data)[offset];
}

void show(const Entry& entry, int batch, const Choice& choice) {
  const Shape& shape = entry.shape;
  for (int head = 0; head < shape.kv_heads; ++head) {
    for (int key = 0; key < entry.real_count; ++key) {
      element<int32_t>(choice.key_order, {batch, head, key}) = entry.keys_of(head)[key].index;
    }
  }
  for (int head = 0; head < shape.heads; ++head) {
    for (int row = 0; row < shape.queries; ++row) {
      element<int32_t>(choice.query_order, {batch, head, row}) = entry.queries_of(head)[row].index;
    }
    for (int tile = 0; tile < entry.tiles().count(); ++tile) {
      for (int block = 0; block < entry.blocks().count(); ++block) {
        element<bool>(choice.taken, {batch, head, tile, block}) =
            entry.ranks_of(head, tile)[block] >= entry.outcome->threshold;
      }
    }
  }
}

void record(const Options& options, int batch, const Outcome& outcome) {
  if (!options.report) return;
  element<float>(options.report->density, {batch}) = outcome.density;
  element<float>(options.report->error, {batch}) = outcome.error;
}

// The options of exact attention for one batch entry.
exact::DenseOptions dense_options(const Options& options, int batch) {
  exact::DenseOptions dense{.scale = options.scale};
  if (options.key_lengths) dense.key_lengths = entry_of(*options.key_lengths, batch);
  if (options.mask) dense.mask = entry_of(*options.mask, options.mask->size(0) == 1 ? 0 : batch);
  return dense;
}

}  // namespace

size_t workspace_bytes(const Tensor& q, const Tensor& k, const Tensor& v, const Options& options) {
  const Context context{q.device};
  return bytes_for(q, k, check_shapes({kOperation, context}, q, k, v, options), options);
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
  const Tensor scratch = check.workspace(workspace, bytes_for(q, k, shape, options));
  check.disjoint({{"out", out},
                  {"workspace", scratch},
                  report("report.density", &Report::density),
                  report("report.error", &Report::error)},
                 {{"q", q}, {"k", k}, {"v", v}, key_lengths, {"mask", options.mask}});
  if (choice) check_choice(check, shape, *choice);

  if (!is_worth_choosing(shape, shape.keys, options)) {
    exact::dense(
        context, q, k, v, out, workspace,
        {.key_lengths = options.key_lengths, .scale = options.scale, .mask = options.mask});
    for (int batch = 0; batch < shape.batch; ++batch) record(options, batch, {});
    return;
  }
  for (int batch = 0; batch < shape.batch; ++batch) {
    const Tensor inputs[] = {entry_of(q, batch), entry_of(k, batch), entry_of(v, batch)};
    const exact::DenseOptions dense = dense_options(options, batch);
    Outcome outcome;
    Entry entry{exact::bind_inputs(check, inputs[0], inputs[1], inputs[2], options.scale)};
    lay_out(shape, q.dtype, workspace.data, entry);
    for (int key = 0, length = lengths(batch); key < length; ++key) {
      if (!dense.mask || element<uint8_t>(*dense.mask, {0, 0, 0, key}) != 0) {
        entry.real_keys[entry.real_count++] = key;
      }
    }
    entry.out = Heads(entry_of(out, batch));
    entry.density = options.density.value_or(0);
    entry.tolerance = options.density ? 0 : options.tolerance.value_or(kDefaultTolerance);
    entry.measures = options.report.has_value();
    entry.outcome = &outcome;
    if (is_worth_choosing(shape, entry.real_count, options)) run_on_cpu(entry);
    if (outcome.threshold == 0) {
      exact::dense(context, inputs[0], inputs[1], inputs[2], entry_of(out, batch), workspace,
                   dense);
    } else if (choice) {
      show(entry, batch, *choice);
    }
    record(options, batch, outcome);
  }
}

void attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
               const Tensor& out, Workspace workspace, const Options& options) {
  attend_and_show(context, q, k, v, out, workspace, options, std::nullopt);
}

}  // namespace skiptile::adaptive
