#include "cpu/row_copier.h"
#include "cpu/threads.h"
#include "rope/gather.h"

namespace skiptile::rope {
namespace {

void gather_prompts(const GatherParams& params, const cpu::RowCopier& copier, int64_t begin,
                    int64_t end) {
  int64_t start = 0;
  for (int64_t sequence = 0; start < end; ++sequence) {
    const int64_t stop = start + params.lengths(sequence);
    for (int64_t row = greater(start, begin); row < lesser(stop, end); ++row) {
      copier.copy(params.cache.row(row - start), params.out.row(row));
    }
    start = stop;
  }
}

void gather_last_rows(const GatherParams& params, const cpu::RowCopier& copier, int64_t begin,
                      int64_t end) {
  for (int64_t sequence = begin; sequence < end; ++sequence) {
    const int64_t length = params.lengths(sequence);
    if (length == 0) {
      copier.zero(params.out.row(sequence));
    } else {
      copier.copy(params.cache.row(length - 1), params.out.row(sequence));
    }
  }
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const GatherParams& params) {
  const int64_t row_bytes = params.row.bytes();
  cpu::parallel_for(params.out_rows, row_bytes, [&](int64_t begin, int64_t end) {
    const cpu::RowCopier copier(params.row, params.cache, params.out, params.out_rows * row_bytes);
    (params.prefill ? gather_prompts : gather_last_rows)(params, copier, begin, end);
  });
}

}  // namespace skiptile::rope
