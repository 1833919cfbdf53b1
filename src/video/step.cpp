// The Sparse VideoGen step: profile, place k and v, and attend. The engine reaches q and out
// through the permutation, so neither is moved.
#include <algorithm>

#include "attention/forward/forward.h"
#include "core/backend.h"
#include "video/placement.h"
#include "video/profile.h"

namespace skiptile::video {
namespace {

namespace engine = skiptile::attention;

constexpr int64_t kMaxSamples = 4096;

ProfileSize checked_profile_size(const Checker& check, const Tensor& q, const Layout& layout,
                                 const Options& options) {
  engine::check_queries(check, q);
  check_layout(check, layout, "q", q.size(1));
  check.in_range("samples", options.samples, 1, kMaxSamples);
  return {q, layout, options.samples};
}

// Checks what profile() and attention() share.
ProfileParams check_step(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                         const Layout& layout, const Options& options) {
  ProfileParams params{engine::check_inputs(check, q, k, v, options.scale)};
  params.size = checked_profile_size(check, q, layout, options);
  check_layout(check, layout, "k", k.size(1));
  check.in_range("half_width", options.half_width, 1, INT64_MAX);
  check.in_range("sink", options.sink, 0, INT64_MAX);
  params.order = TokenOrder(layout);
  params.seed = options.seed;

  const int tokens = params.shape.queries;
  const auto text = static_cast<int>(layout.text_tokens);
  engine::BandMask& mask = params.mask;
  mask.local =
      layout.text_first ? engine::Interval{text, tokens} : engine::Interval{0, tokens - text};
  mask.global =
      layout.text_first ? engine::Interval{0, text} : engine::Interval{tokens - text, tokens};
  mask.half_width = static_cast<int>(std::min<int64_t>(options.half_width, mask.local.size()));
  mask.sink = static_cast<int>(std::min<int64_t>(options.sink, mask.local.size()));
  mask.global_lengths =
      engine::check_lengths(check, {"text_lengths", options.text_lengths}, params.shape.batch, text,
                            "text_lengths[{}] is {}, but the layout has {} text tokens");
  return params;
}

void run_profile(const Context& context, ProfileParams params, void* scratch, const Tensor& kinds) {
  params.partials = static_cast<float*>(scratch);
  params.log2_sums = params.partials + params.size.rows * params.shape.head_dim;
  params.kinds = static_cast<int32_t*>(kinds.data);
  std::copy_n(kinds.strides.begin(), 2, params.kind_strides);
  run(context, params);
}

engine::QuantisedKeys cut_both_orders(Cutter& cut, const Tensor& k) {
  const auto size = [&](int dim) { return static_cast<int>(k.size(dim)); };
  const engine::Shape shape{size(0), size(2), size(2), size(1), size(1), size(3), size(3)};
  return engine::cut_quantised_keys(cut, k.device, shape, 0, 2);
}

// The engine's counter, the head kinds, then an area that holds the profile's partials first and
// the placed or the quantised k and v after.
struct WorkspacePlan {
  size_t kinds_at = engine::kEngineBytes;
  size_t area_at;
  size_t k_bytes;
  size_t bytes;

  WorkspacePlan(const Tensor& q, const Tensor& k, const ProfileSize& profile, Precision precision)
      : area_at(kinds_at + round_up(q.size(0) * q.size(2) * sizeof(int32_t), 16) + kLineBytes),
        k_bytes(k.elements() * size_of(k.dtype)) {
    Cutter cut(nullptr);
    const bool quantises = precision == Precision::kInt8;
    if (quantises) cut_both_orders(cut, k);
    bytes = area_at + std::max(quantises ? cut.bytes() : 2 * k_bytes, profile.bytes);
  }

  // On a cache line, so that no row of k straddles one more than it must.
  std::byte* area(void* workspace) const {
    std::byte* latest = static_cast<std::byte*>(workspace) + area_at;
    return latest - reinterpret_cast<uintptr_t>(latest) % kLineBytes;
  }

  static constexpr size_t kLineBytes = 128;
};

// Like k, but with each head's tokens together.
Tensor placed_like(const Tensor& k, const void* data) {
  return Tensor::contiguous(data, k.dtype, {k.size(0), k.size(2), k.size(1), k.size(3)}, k.device)
      .transposed(1, 2);
}

}  // namespace

size_t profile_workspace_bytes(const Tensor& q, const Layout& layout, const Options& options) {
  const Context context{q.device};
  return checked_profile_size({"video.profile", context}, q, layout, options).bytes;
}

void profile(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
             const Layout& layout, const Tensor& head_kinds, Workspace workspace,
             const Options& options) {
  const Checker check("video.profile", context);
  const ProfileParams params = check_step(check, q, k, v, layout, options);
  constexpr DType kKindTypes[] = {DType::kInt32};
  check.shaped({"out", head_kinds}, {q.size(0), q.size(2)});
  check.dtype({"out", head_kinds}, kKindTypes);
  const Tensor scratch = check.workspace(workspace, params.size.bytes);
  check.disjoint({{"out", head_kinds}, {"workspace", scratch}},
                 {{"q", q}, {"k", k}, {"v", v}, {"text_lengths", options.text_lengths}});
  if (head_kinds.elements() != 0) run_profile(context, params, workspace.data, head_kinds);
}

size_t attention_workspace_bytes(const Tensor& q, const Tensor& k, const Layout& layout,
                                 const Options& options) {
  const Context context{q.device};
  const Checker check("video.attention", context);
  const ProfileSize profile = checked_profile_size(check, q, layout, options);
  check.tensor({"k", k}, 4);
  if (options.precision == Precision::kInt8) engine::check_inputs(check, q, k, k, options.scale);
  return WorkspacePlan(q, k, profile, options.precision).bytes;
}

void attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
               const Layout& layout, const std::optional<Tensor>& head_kinds, const Tensor& out,
               Workspace workspace, const Options& options) {
  const Checker check("video.attention", context);
  const ProfileParams step = check_step(check, q, k, v, layout, options);
  check.shaped({"head_kinds", head_kinds}, {q.size(0), q.size(2)});
  check.dtype({"head_kinds", head_kinds}, kHeadKindTypes);
  check.shaped({"out", out}, shape_of(q));
  check.same_dtype({"out", out}, {"q", q});
  const WorkspacePlan plan(q, k, step.size, options.precision);
  const Tensor scratch = check.workspace(workspace, plan.bytes);
  check.disjoint({{"out", out}, {"workspace", scratch}}, {{"q", q},
                                                          {"k", k},
                                                          {"v", v},
                                                          {"text_lengths", options.text_lengths},
                                                          {"head_kinds", head_kinds}});
  if (step.shape.empty()) return;

  std::byte* area = plan.area(workspace.data);
  const Tensor kinds = head_kinds.value_or(
      Tensor::contiguous(static_cast<std::byte*>(workspace.data) + plan.kinds_at, DType::kInt32,
                         {q.size(0), q.size(2)}, context.device));
  if (!head_kinds) run_profile(context, step, area, kinds);

  engine::EngineCall params{{static_cast<const engine::Inputs&>(step)}};
  params.out = engine::Heads(out);
  params.mask.kind = engine::Mask::Kind::kBand;
  params.mask.band = step.mask;
  params.mask.band.placed = IndexView(kinds);
  params.order = static_cast<const GridTranspose&>(step.order);
  params.next_job = static_cast<int*>(workspace.data);
  if (options.precision == Precision::kInt8) {
    Cutter cut(area);
    params.quantised = cut_both_orders(cut, k);  // which places them too
  } else {
    const Tensor placed_k = placed_like(k, area);
    const Tensor placed_v = placed_like(k, area + plan.k_bytes);
    place_temporal_heads(context, k, v, layout, kinds, placed_k, placed_v);
    params.placed_k = engine::Heads(placed_k);
    params.placed_v = engine::Heads(placed_v);
  }
  run(context, params);
}

}  // namespace skiptile::video
