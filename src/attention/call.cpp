#include "attention/call.h"

#include <algorithm>
#include <cmath>

#include "attention/forward/tilings.h"
#include "attention/plan/prepare.h"
#include "core/backend.h"

namespace skiptile::attention {
namespace {

constexpr int kH100Multiprocessors = 132;
constexpr int64_t kCachedKeyBytes = 24 << 20;  // about half of an H100's L2 cache

size_t counter_bytes(Device device) { return device.is_cuda() ? kEngineBytes : 0; }

// What the plain call would split into, on an H100 or the CPU. Any other makes do with that.
size_t partial_bytes(Device device, Shape shape, const SequenceMask& sequences) {
  if (shape.empty() || shape.kv_heads == 0 || shape.heads % shape.kv_heads != 0) return 0;
  shape.value_dim = shape.head_dim;
  Mask plain;
  plain.sequences = {sequences.count, sequences.longest_queries, sequences.longest_keys,
                     sequences.packed, sequences.ragged};
  if (!device.is_cuda()) return cpu_schedule(shape, plain, {}).partial_bytes(shape.value_dim);
  const auto choice = choose_hopper_tiling(shape, plain, kH100Multiprocessors, {});
  return choice ? choice->schedule.partial_bytes(shape.value_dim) : 0;
}

}  // namespace

WorkspacePlan::WorkspacePlan(Device device, Shape shape, const SequenceMask& sequences, bool tables)
    : segments_at(counter_bytes(device)) {
  const size_t count = sequences.count;
  first_tiles_at = segments_at + (tables ? count * sizeof(Segment) : 0);
  key_marks_at = first_tiles_at + (sequences.ragged ? round_up((count + 1) * sizeof(int), 16) : 0);
  partials_at = key_marks_at + (tables ? 0 : round_up(count * key_mark_count(shape.keys), 16));
  bytes = partials_at + partial_bytes(device, shape, sequences);
}

Int8Workspace::Int8Workspace(Device device, const Shape& shape, int packed_sequences,
                             void* memory) {
  Cutter cut(memory);
  keys = cut_quantised_keys(cut, device, shape, packed_sequences);
  cut(near_lse, int64_t{shape.all_heads()} * shape.queries);
  bytes = cut.bytes();
}

Call::Call(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
           std::optional<float> scale, const std::optional<Tensor>& lse,
           const std::optional<Tensor>& sinks)
    : check_(check),
      q_(q),
      lse_(lse),
      sinks_(sinks),
      scale_(scale ? std::abs(*scale) : 1 / std::sqrt(static_cast<double>(q.size(-1)))),
      engine_{{bind_inputs(check, batched(q), batched(k), batched(v), scale)}} {
  sequences() = {shape().batch, shape().queries, shape().keys};
  sequences().key_lengths.limit = shape().keys;
  check.shaped({"sinks", sinks}, {shape().heads});
  check.dtype({"sinks", sinks}, kFloatTypes);
  if (sinks) engine_.sinks = {sinks->data, sinks->dtype, sinks->stride(0)};
}

void Call::set_reach(bool causal, SlidingWindow window) {
  check_.require(window.left >= -1 && window.right >= -1, "window is (", window.left, ", ",
                 window.right, "), but each side must be at least 0, or -1 to leave it open");
  if (causal) window.right = 0;
  Interval& reach = sequences().reach;
  if (window.left >= 0 && window.left < kUnbounded) reach.begin = -static_cast<int>(window.left);
  if (window.right >= 0 && window.right < kUnbounded)
    reach.end = static_cast<int>(window.right) + 1;
}

void Call::set_softcap(std::optional<float> softcap) {
  if (!softcap) return;
  const auto scale = static_cast<float>(scale_ / *softcap);
  if (!(*softcap > 0 && std::isfinite(*softcap) && std::isfinite(scale))) {
    check_.fail("softcap is ", real_text(*softcap), ", but must be finite and above 0");
  }
  scale_before_softmax();
  engine_.edits.scale = scale;
  engine_.edits.softcap = *softcap;
}

void Call::scale_before_softmax() {
  if (engine_.edits.scales) return;
  engine_.edits.scales = true;
  engine_.edits.scale = static_cast<float>(scale_);
  engine_.log2_scale = kLog2E;
}

void Call::set_mask(const Tensor& mask) {
  check_.tensor({"mask", mask}, 0, 4);
  const DType allowed[] = {DType::kBool, DType::kFloat32, q_.dtype};
  check_.dtype({"mask", mask}, DTypes(allowed).first(q_.dtype == DType::kFloat32 ? 2 : 3));
  const int64_t full[] = {shape().batch, shape().heads, shape().queries, shape().keys};
  Tensor view = mask;
  while (view.rank < 4) view = view.unsqueezed(0);
  for (int dim = 0; dim < 4; ++dim) {
    check_.require(view.size(dim) == 1 || view.size(dim) == full[dim], "mask has shape ",
                   shape_of(mask), ", but must broadcast to ", std::span<const int64_t>(full));
    if (view.size(dim) == 1) view.strides[dim] = 0;
  }
  if (mask.elements() == 0) return;
  engine_.edits.mask = {IndexView(view), mask.dtype, view.stride(1) == 0 && view.stride(2) == 0};
  if (mask.dtype != DType::kBool) scale_before_softmax();
}

void Call::bind_outputs(const Tensor& out) {
  Tensor like = q_;
  like.shape[q_.rank - 1] = shape().value_dim;
  check_.shaped({"out", out}, shape_of(like));
  check_.same_dtype({"out", out}, {"q", q_});
  check_.shaped({"lse", lse_}, shape_of(q_.transposed(-3, -2)).first(q_.rank - 1));
  check_.dtype({"lse", lse_}, kFloat32Only);
  engine_.out = Heads(batched(out));
  if (!lse_) return;
  engine_.lse = static_cast<float*>(lse_->data);
  std::copy_n(lse_->strides.begin(), lse_->rank, engine_.lse_strides + 3 - lse_->rank);
}

Int8Workspace Call::int8_workspace(void* memory) const {
  const SequenceMask& mask = engine_.mask.sequences;
  return {check_.context().device, shape(), mask.packed ? mask.count : 0, memory};
}

Tensor Call::bind_workspace(Workspace workspace) {
  const Device device = check_.context().device;
  const WorkspacePlan plan(device, shape(), sequences(), engine_.finds_segments);
  const bool by_key = engine_.edits.mask.by_key;
  const size_t int8_bytes =
      precision_ == Precision::kInt8 && !shape().empty() ? int8_workspace(nullptr).bytes : 0;
  // Released programs may pass a plain call no more than its counter. It then runs without splits.
  const bool bare = workspace.bytes < plan.bytes && !engine_.finds_segments && !by_key &&
                    int8_bytes == 0 && workspace.bytes >= counter_bytes(device);
  const Tensor used =
      check_.workspace(workspace, bare ? counter_bytes(device) : plan.bytes + int8_bytes);
  auto* bytes = static_cast<uint8_t*>(workspace.data);
  engine_.next_job = reinterpret_cast<int*>(bytes);
  if (bare) return used;

  int8_memory_ = bytes + plan.bytes;
  engine_.partials = reinterpret_cast<float*>(bytes + plan.partials_at);
  engine_.partial_bytes = plan.bytes - plan.partials_at;
  SequenceMask& mask = sequences();
  if (engine_.finds_segments) {
    mask.segments = reinterpret_cast<Segment*>(bytes + plan.segments_at);
    mask.first_tiles = reinterpret_cast<int*>(bytes + plan.first_tiles_at);
  }
  if (by_key) {
    engine_.key_marks = bytes + plan.key_marks_at;
    mask.marks = IndexView(Tensor::strided(engine_.key_marks, DType::kUInt8, {1, 1, 1, 1},
                                           {key_mark_count(shape().keys), 0, 0, 1}));
    mask.mark_shift = ElementMask::kRunShift;
  }
  return used;
}

void Call::run_into(const Tensor& out, Workspace workspace,
                    std::initializer_list<Argument> inputs) {
  bind_outputs(out);
  const Tensor scratch = bind_workspace(workspace);
  const Argument written[] = {{"out", out}, {"lse", lse_}, {"workspace", scratch}};
  const Argument own_inputs[] = {{"q", q_}, {"sinks", sinks_}};
  check_.disjoint(written, own_inputs);
  check_.disjoint(written, std::span(inputs.begin(), inputs.size()));
  if (shape().empty()) return;

  if (precision_ == Precision::kInt8) {
    const Int8Workspace memory = int8_workspace(int8_memory_);
    if (sequences().reach.end == 1) run_near_keys(memory.near_lse);
    engine_.quantised = memory.keys;
  }
  run_engine(engine_);
}

// Leaves the others to the engine, which adds them to this result.
void Call::run_near_keys(float* lse) {
  EngineCall near = engine_;
  near.mask.sequences.part = KeyPart::kNear;
  near.sinks = {};
  near.lse = lse;
  near.lse_strides[0] = int64_t{shape().heads} * shape().queries;
  near.lse_strides[1] = shape().queries;
  near.lse_strides[2] = 1;
  run_engine(near);
  sequences().part = KeyPart::kFar;
  engine_.near_lse = lse;
}

void Call::run_engine(EngineCall& call) const {
  SequenceMask& mask = call.mask.sequences;
  if (mask.reach.end != kUnbounded && mask.part != KeyPart::kNear) {
    const int64_t head_bytes = int64_t{mask.longest_keys} * (shape().head_dim + shape().value_dim) *
                               (call.quantised.present() ? 1 : size_of(call.key_dtype));
    mask.kv_heads_together = static_cast<int>(
        clamped<int64_t>(kCachedKeyBytes / (head_bytes + 1), 1,
                         greater<int64_t>(int64_t{mask.count} * shape().kv_heads, 1)));
  }
  run(check_.context(), call);
}

}  // namespace skiptile::attention
