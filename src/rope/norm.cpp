#include "rope/norm.h"

#include "core/backend.h"
#include "core/rows.h"

namespace skiptile::rope {
namespace {

using OptionalTensor = std::optional<Tensor>;

NormWeight weight_for(const Checker& check, Argument weight, const Tensor& x, bool across_heads) {
  if (weight.tensor == nullptr) return {};
  const int64_t count = x.size(-1) * (across_heads ? x.size(-2) : 1);
  check.shaped(weight, {count});
  check.dtype(weight, kFloatTypes);
  const int64_t stride = weight.tensor->stride(0);
  return {weight.tensor->data, weight.tensor->dtype, stride, across_heads ? x.size(-1) * stride : 0,
          1 / static_cast<float>(greater<int64_t>(count, 1))};
}

void bind_norm(const Checker& check, const Tensor& q, const OptionalTensor& k, const Norm& norm,
               NormParams& params) {
  check.in_range("head_dim", q.size(-1), 0, kMaxNormChannels);
  check.require(std::isfinite(norm.eps) && norm.eps >= 0, "eps is ", real_text(norm.eps),
                ", but must be finite and not negative");
  check.require(std::isfinite(norm.weight_offset), "weight_offset is ",
                real_text(norm.weight_offset), ", but must be finite");
  check.require(k || !norm.k_weight, "k_weight is given, so k is needed");
  params.head_dim = static_cast<int>(q.size(-1));
  params.q_weight = weight_for(check, {"q_weight", norm.q_weight}, q, norm.across_heads);
  if (k) params.k_weight = weight_for(check, {"k_weight", norm.k_weight}, *k, norm.across_heads);
  params.eps = norm.eps;
  params.weight_offset = norm.weight_offset;
  params.across_heads = norm.across_heads;
}

void bind_cache(const Checker& check, const OptionalTensor& k, const CacheWrite& cache,
                NormParams& params) {
  if (!k) check.fail("cache is given, so k is needed");
  const Argument v{"v", cache.v};
  const Argument k_pages{"cache's k_pages", cache.k_pages};
  const Argument v_pages{"cache's v_pages", cache.v_pages};
  check.shaped(v, shape_of(*k));
  check.tensor(k_pages, 4);
  const int64_t pages = cache.k_pages.size(0);
  const int64_t page_size = cache.k_pages.size(1);
  for (const Argument& each : {k_pages, v_pages}) {
    check.shaped(each, {pages, page_size, k->size(-2), k->size(-1)});
  }
  check.same_dtype(v, {"k", k});
  check_page_types(check, k_pages, v_pages, {"k", k});
  params.float8_pages = cache.k_pages.dtype == DType::kFloat8E4M3;
  params.k_scale = {check, {"k_scale", cache.k_scale}, k_pages};
  params.v_scale = {check, {"v_scale", cache.v_scale}, v_pages};
  check.in_range("the number of pages", pages, 0);
  check.in_range("page_size", page_size, 0);
  check.in_range("the number of slots in cache", pages * page_size, 0);
  check.shaped({"slots", cache.slots}, shape_of(*k).first(k->rank - 2));
  check.dtype({"slots", cache.slots}, kIndexTypes);

  params.v = Heads(cache.v);
  params.k_pages = Heads(cache.k_pages);
  params.v_pages = Heads(cache.v_pages);
  params.slots = IndexView(k->rank == 4 ? cache.slots : cache.slots.unsqueezed(0));
  params.page_size = Divisor(page_size);
  params.slot_count = pages * page_size;
  params.bad_slot =
      check.fault("slots holds {} for token {} of batch entry {}, but cache has {} slots");
}

// The CPU refuses a bad slot before anything is written.
void check_slots(const NormParams& params) {
  for (int index = 0; params.slots.present() && index < params.rotation.all_tokens; ++index) {
    const auto [batch, token] = params.rotation.tokens.divide(index);
    params.slot_of(batch, token);
  }
}

}  // namespace

void norm_apply(const Context& context, const Tensor& q, const OptionalTensor& k, const Norm& norm,
                const std::optional<Tables>& tables, const ApplyOptions& options,
                const std::optional<CacheWrite>& cache) {
  const Checker check("rope.norm_apply_", context);
  check_heads(check, q, k);
  check.require(tables || !(options.positions || options.axes || options.axes_tensor),
                "positions or axes is given, so cos_sin is needed");
  const Tensor no_frequencies{nullptr, DType::kFloat32, q.device, 2, {q.size(-3), 0}, {0, 1}};
  const Tables used = tables.value_or(Tables{no_frequencies, no_frequencies});
  NormParams params{.rotation = describe_rotation(check, q, k, "cos_sin", used, options)};
  bind_norm(check, q, k, norm, params);
  if (cache) bind_cache(check, k, *cache, params);

  const auto part = [&](Tensor CacheWrite::*member) {
    return cache ? OptionalTensor(*cache.*member) : std::nullopt;
  };
  const OptionalTensor v = part(&CacheWrite::v);
  const OptionalTensor k_pages = part(&CacheWrite::k_pages);
  const OptionalTensor v_pages = part(&CacheWrite::v_pages);
  const OptionalTensor slots = part(&CacheWrite::slots);
  const OptionalTensor absent;
  check.disjoint({{"q", q}, {"k", k}, {"cache's k_pages", k_pages}, {"cache's v_pages", v_pages}},
                 {{"q_weight", norm.q_weight},
                  {"k_weight", norm.k_weight},
                  {"cos_sin", used.cos},
                  {"cos_sin", used.sin},
                  {"positions", options.positions},
                  {"axes", options.axes_tensor},
                  {"v", v},
                  {"slots", slots},
                  {"k_scale", cache ? cache->k_scale : absent},
                  {"v_scale", cache ? cache->v_scale : absent}});
  params.vector_rows = has_vector_rows(q);
  for (const OptionalTensor* each : {&k, &norm.q_weight, &norm.k_weight, &v, &k_pages, &v_pages}) {
    if (*each) params.vector_rows &= has_vector_rows(**each);
  }

  const ApplyParams& rotation = params.rotation;
  if (rotation.all_tokens == 0 || params.head_dim == 0) return;
  if (rotation.q.count + rotation.k.count == 0) return;
  if (!context.device.is_cuda()) {
    check_positions(rotation);
    check_slots(params);
  }
  run(context, params);
}

}  // namespace skiptile::rope
