#include "skiptile/rope.h"

#include "bindings/ffi.h"
#include "rope/apply.h"

namespace skiptile::rope {
namespace {

using OptionalTensor = std::optional<Tensor>;

AxisLayout layout_named(const Checker& check, std::string_view name) {
  if (name == "chunked") return AxisLayout::kChunked;
  if (name == "interleaved") return AxisLayout::kInterleaved;
  if (name == "round_robin") return AxisLayout::kRoundRobin;
  if (name == "ernie") return AxisLayout::kErnie;
  check.fail("layout is '", name, "', but must be chunked, interleaved, round_robin or ernie");
}

// One digit for each frequency.
std::string axis_digits(std::string_view layout, ffi::Integers sections) {
  const Context host;
  std::string digits;
  for (const int64_t axis : axis_map(layout_named({"rope.axis_map", host}, layout), sections)) {
    digits += std::to_string(axis);
  }
  return digits;
}

Tables halves_of(const Checker& check, Argument table) {
  check.tensor(table, 2);
  const Tensor& cos_sin = *table.tensor;
  const int64_t width = cos_sin.size(1);
  check.require(width % 2 == 0, table.name, " has ", width,
                " columns, but needs an even number: cosines, then sines");
  return {cos_sin.slice(1, 0, width / 2), cos_sin.slice(1, width / 2, width)};
}

Tables tables_of(const Checker& check, const Tensor& cos_sin, const OptionalTensor& sin) {
  return sin ? Tables{cos_sin, *sin} : halves_of(check, {"cos_sin", cos_sin});
}

Pairing pairing_named(const Checker& check, std::string_view name) {
  check.require(name == "half" || name == "adjacent", "pairing is '", name,
                "', but must be half or adjacent");
  return name == "half" ? Pairing::kHalf : Pairing::kAdjacent;
}

void apply_any(const Context& context, const Tensor& q, const OptionalTensor& k,
               const Tensor& cos_sin, const OptionalTensor& sin, const OptionalTensor& positions,
               std::optional<ffi::Integers> axes, const OptionalTensor& axes_tensor,
               std::string_view pairing) {
  const Checker check("rope.apply_", context);
  const ApplyOptions options{positions, axes, axes_tensor, pairing_named(check, pairing)};
  rotate(check, q, k, "cos_sin", tables_of(check, cos_sin, sin), options);
}

void norm_apply_any(const Context& context, const Tensor& q, const OptionalTensor& k,
                    const OptionalTensor& q_weight, const OptionalTensor& k_weight, float eps,
                    bool across_heads, float weight_offset, const OptionalTensor& cos_sin,
                    const OptionalTensor& sin, const OptionalTensor& positions,
                    std::optional<ffi::Integers> axes, const OptionalTensor& axes_tensor,
                    std::string_view pairing, const OptionalTensor& v,
                    const OptionalTensor& k_pages, const OptionalTensor& v_pages,
                    const OptionalTensor& slots, const OptionalTensor& k_scale,
                    const OptionalTensor& v_scale) {
  const Checker check("rope.norm_apply_", context);
  std::optional<CacheWrite> cache;
  if (v && k_pages && v_pages && slots) cache = {*v, *k_pages, *v_pages, *slots, k_scale, v_scale};
  check.require(cache || !(v || k_pages || v_pages || slots),
                "v, cache and slots go together: give all three, or none");
  check.require(cache || !(k_scale || v_scale), "k_scale or v_scale is given, so cache is needed");
  norm_apply(context, q, k, {q_weight, k_weight, eps, across_heads, weight_offset},
             cos_sin ? std::optional(tables_of(check, *cos_sin, sin)) : std::nullopt,
             {positions, axes, axes_tensor, pairing_named(check, pairing)}, cache);
}

Tensor split_heads(const Checker& check, Argument flat, int64_t head_size) {
  check.tensor(flat, 2);
  const int64_t width = flat.tensor->size(1);
  check.require(width % head_size == 0, flat.name, " has ", width,
                " columns, but needs a multiple of head_size ", head_size);
  Tensor heads = flat.tensor->unsqueezed(1);
  heads.shape[1] = width / head_size;
  heads.shape[2] = head_size;
  heads.strides[1] = head_size * heads.strides[2];
  return heads;
}

// For skiptile.compat: q and k are [tokens, heads * head_size].
void apply_flat(const Context& context, const Tensor& q, const Tensor& k, const Tensor& cos_sin,
                const Tensor& positions, const OptionalTensor& axis_map, std::string_view layout,
                ffi::Integers sections, int64_t head_size, int64_t rotary_dim, bool neox) {
  const Checker check("rope.apply_", context);
  check.in_range("head_size", head_size, 1);
  check.tensor({"cos_sin_cache", cos_sin}, 2);
  check.require(cos_sin.size(1) == rotary_dim, "cos_sin_cache has ", cos_sin.size(1),
                " columns, but rotary_dim is ", rotary_dim);
  std::array<int64_t, kMaxFrequencies> axes;
  const int count = fill_axis_map(check, layout_named(check, layout), sections, axes);
  check.require(2 * int64_t{count} == rotary_dim, "mrope_section ", sections, " sums to ", count,
                ", but the sections must sum to half of rotary_dim ", rotary_dim);

  ApplyOptions options{.positions = positions,
                       .pairing = neox ? Pairing::kHalf : Pairing::kAdjacent};
  if (axis_map) {
    check.tensor({"axis_map", axis_map}, 1);
    check.require(axis_map->size(0) >= count, "axis_map has ", axis_map->size(0),
                  " entries, but there are ", count, " frequencies");
    options.axes_tensor = axis_map->slice(0, 0, count);  // callers pad it to half the head
  } else {
    options.axes = std::span(axes).first(count);
  }
  rotate(check, split_heads(check, {"q", q}, head_size), split_heads(check, {"k", k}, head_size),
         "cos_sin_cache", halves_of(check, {"cos_sin_cache", cos_sin}), options);
}

}  // namespace

SKIPTILE_EXPORT(rope_axis_map, axis_digits)
SKIPTILE_EXPORT(rope_apply, apply_any)
SKIPTILE_EXPORT(rope_norm_apply, norm_apply_any)
SKIPTILE_EXPORT(rope_apply_flat, apply_flat)
SKIPTILE_EXPORT(rope_prefill_rows, prefill_rows)
SKIPTILE_EXPORT(rope_gather_prefill, gather_prefill)
SKIPTILE_EXPORT(rope_gather_decode, gather_decode)

}  // namespace skiptile::rope
