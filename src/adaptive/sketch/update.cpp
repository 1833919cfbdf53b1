#include "adaptive/sketch/update.h"

#include "core/backend.h"

namespace skiptile::adaptive {
namespace {

using attention::Heads;

UpdateParams bind_cache(const Checker& check, const PagedCache& cache) {
  const SketchView sketch(check, cache);
  return {Heads(cache.k), cache.k.dtype, static_cast<int>(cache.k.size(2)),
          static_cast<int>(cache.k.size(3)), sketch};
}

void check_values_and_run(const Context& context, const UpdateParams& params) {
  for (int sequence = 0; sequence < params.paging.batch && !context.device.is_cuda(); ++sequence) {
    const auto [begin, end] = runs_touching(params.fresh_keys(sequence));
    for (int run = begin; run < end; ++run) params.slot_of(sequence, run);
  }
  if (params.paging.batch > 0 && params.kv_heads > 0) run(context, params);
}

}  // namespace

SketchView::SketchView(const Checker& check, const PagedCache& cache) {
  const Argument k("cache.k", cache.k);
  check.tensor(k, 4);
  constexpr DType kPageTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                  DType::kFloat8E4M3};
  check.dtype(k, DTypes(kPageTypes).subspan(cache.k.device.is_cuda() ? 1 : 0));
  attention::check_head_dim(check, k);
  check.in_range("the page size of cache.k", cache.k.size(1), 1, attention::kMaxTokens);
  check.require(cache.k.size(1) % kSketchKeys == 0, "cache.k has a page size of ", cache.k.size(1),
                ", but needs a multiple of ", kSketchKeys);
  check.in_range("the number of pages", cache.k.size(0), 0);
  check.in_range("the number of heads of cache.k", cache.k.size(2), 0, 1 << 10);

  const Argument sketch("cache.sketch", cache.sketch);
  constexpr DType kBytes[] = {DType::kUInt8};
  check.shaped(sketch, sketch_shape(cache.k));
  check.dtype(sketch, kBytes);
  check.require(cache.sketch.elements() == 0 || has_vector_rows(cache.sketch),
                "cache.sketch must have dense rows that are aligned to 16 bytes, as a new one has");
  runs_ = IndexView(cache.sketch);
  panels_ = ceil_div(static_cast<int>(cache.k.size(3)), kPanelChannels);
}

std::array<int64_t, 4> sketch_shape(const Tensor& k_pages) {
  const Context context{k_pages.device};
  Checker("adaptive.new_sketch", context).tensor({"k_pages", k_pages}, 4);
  return {k_pages.size(0), k_pages.size(2), k_pages.size(1) / kSketchKeys,
          ceil_div(k_pages.size(3), kPanelChannels) * int64_t{sizeof(SketchPanel)}};
}

void update_sketch(const Context& context, const PagedCache& cache, const Tensor& page_table,
                   const Tensor& starts, const Tensor& lengths) {
  const Checker check("adaptive.update_sketch_", context);
  UpdateParams params = bind_cache(check, cache);
  params.paging = Paging(check, cache.k, page_table, lengths, 1, attention::kMaxTokens);
  check.shaped({"starts", starts}, {params.paging.batch});
  check.dtype({"starts", starts}, kIndexTypes);
  check.disjoint({{"cache.sketch", cache.sketch}}, {{"cache.k", cache.k},
                                                    {"cache.v", cache.v},
                                                    {"page_table", page_table},
                                                    {"starts", starts},
                                                    {"lengths", lengths}});
  params.starts = IndexView(starts);
  params.bad_start = check.fault("starts[{}] is {}, but must be from 0 to its length {}");
  if (params.paging.capacity > 0) check_values_and_run(context, params);
}

void append(const Context& context, const PagedCache& cache, const Tensor& k, const Tensor& v,
            int64_t start, const std::optional<Tensor>& start_tensor, const Tensor& lengths) {
  const Checker check("adaptive.append", context);
  UpdateParams params = bind_cache(check, cache);
  attention::check_keys(check, cache.k, {"cache.k", cache.k}, {"cache.v", cache.v}, 4);
  check.tensor({"k", k}, 4);
  check.dtype({"k", k}, kFloatTypes);
  const int64_t batch = cache.k.size(0);
  check.in_range("the batch size", batch, 0, 1 << 20);
  check.in_range("the number of new tokens", k.size(1), 0, cache.k.size(1));
  check.shaped({"k", k}, {batch, k.size(1), params.kv_heads, params.head_dim});
  check.shaped({"v", v}, {batch, k.size(1), params.kv_heads, cache.v.size(3)});
  check.same_dtype({"k", k}, {"cache.k", cache.k});
  check.same_dtype({"v", v}, {"cache.k", cache.k});
  check.tensor({"start", start_tensor}, 0);
  check.dtype({"start", start_tensor}, kIndexTypes);
  check.shaped({"lengths", lengths}, {batch});
  check.dtype({"lengths", lengths}, kIndexTypes);
  check.disjoint({{"cache.k", cache.k},
                  {"cache.v", cache.v},
                  {"cache.sketch", cache.sketch},
                  {"lengths", lengths}},
                 {{"k", k}, {"v", v}, {"start", start_tensor}});
  params.paging.lengths = IndexView(lengths);
  params.paging.batch = static_cast<int>(batch);
  params.paging.capacity = static_cast<int>(cache.k.size(1));
  if (start_tensor) params.starts = IndexView(*start_tensor);
  params.start = start;
  params.bad_start =
      check.fault("row {} of the cache holds {} tokens, but the new ones fit only after 0 to {}");
  params.new_count = static_cast<int>(k.size(1));
  params.appended[0] = {Heads(k), params.k, params.head_dim};
  params.appended[1] = {Heads(v), Heads(cache.v), static_cast<int>(v.size(3))};
  check_values_and_run(context, params);
}

}  // namespace skiptile::adaptive
