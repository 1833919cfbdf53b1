#include "rope/gather.h"

#include <algorithm>

#include "core/backend.h"
#include "skiptile/rope.h"

namespace skiptile::rope {
namespace {

GatherParams bind_inputs(const Checker& check, const Tensor& cache, const Tensor& lengths) {
  check.tensor({"cache", cache}, 2);
  check.tensor({"lengths", lengths}, 1);
  check.dtype({"lengths", lengths}, kIndexTypes);
  GatherParams params{};
  params.cache_rows = cache.size(0);
  params.lengths = IndexView(lengths);
  params.sequences = lengths.size(0);
  params.bad_length = check.fault("lengths[{}] is {}, but the cache has {} rows");
  params.bad_total = check.fault("lengths sum to {}, but total is {}");
  return params;
}

// The lengths must be in host memory.
int64_t checked_total(const GatherParams& params) {
  int64_t total = 0;
  for (int64_t sequence = 0; sequence < params.sequences; ++sequence) {
    const int64_t length = params.lengths(sequence);
    params.check_length(sequence, length);
    total += length;
  }
  return total;
}

void gather(const Checker& check, bool prefill, const Tensor& cache, const Tensor& lengths,
            const Tensor& out) {
  GatherParams params = bind_inputs(check, cache, lengths);
  check.tensor({"out", out}, 2);
  check.shaped({"out", out}, {prefill ? out.size(0) : params.sequences, cache.size(1)});
  check.same_dtype({"out", out}, {"cache", cache});
  check.disjoint({{"out", out}}, {{"cache", cache}, {"lengths", lengths}});

  const int word_bytes = std::min(widest_word(cache), widest_word(out));
  params.prefill = prefill;
  params.cache = WordRows(cache, word_bytes);
  params.out = WordRows(out, word_bytes);
  params.row = RowShape(cache, word_bytes);
  params.out_rows = out.size(0);
  if (!check.context().device.is_cuda()) {
    const int64_t total = checked_total(params);
    if (prefill && total != params.out_rows) params.bad_total.report(total, params.out_rows);
  }
  // An empty prefill still runs, to check its lengths against the total.
  if (params.row.words > 0 && (prefill || params.out_rows > 0)) run(check.context(), params);
}

}  // namespace

int64_t prefill_rows(const Context& context, const Tensor& cache, const Tensor& lengths) {
  const Checker check("rope.gather_prefill", context);
  GatherParams params = bind_inputs(check, cache, lengths);
  if (!context.device.is_cuda()) return checked_total(params);
  refuse_capture(check, "pass total");
  const std::vector<int64_t> on_host = gpu::read_indices(context, lengths);
  params.lengths = IndexView(Tensor::contiguous(on_host.data(), DType::kInt64, {lengths.size(0)}));
  return checked_total(params);
}

void gather_prefill(const Context& context, const Tensor& cache, const Tensor& lengths,
                    const Tensor& out) {
  gather(Checker("rope.gather_prefill", context), true, cache, lengths, out);
}

void gather_decode(const Context& context, const Tensor& cache, const Tensor& lengths,
                   const Tensor& out) {
  gather(Checker("rope.gather_decode", context), false, cache, lengths, out);
}

}  // namespace skiptile::rope
