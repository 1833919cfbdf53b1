// attention.merge: two finished results, as partial ones whose weights sum to one.
#pragma once

#include "attention/inputs.h"
#include "core/elements.h"
#include "core/isa.h"

namespace skiptile::attention {

struct ResultView {
  Heads out;  // null in an absent result
  DType dtype = DType::kFloat32;
  Heads lse;

  SKIPTILE_HD float& lse_at(int64_t batch, int64_t token, int64_t head) const {
    return static_cast<float*>(lse.data)[lse.offset(batch, token, head)];
  }
  SKIPTILE_HD LogSum weights(int64_t batch, int64_t token, int64_t head) const {
    return out.data == nullptr ? LogSum::empty() : LogSum::of_log(lse_at(batch, token, head));
  }
};

struct MergeParams {
  ResultView parts[2];
  ResultView merged;
  int64_t rows = 0;  // count (batch, token, head)
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t channels = 0;

  struct Row {
    int64_t offsets[2];
    float shares[2];  // a part with none is not read, so whatever it holds does not count
    int64_t merged_offset;
  };

  SKIPTILE_HD Row weigh(int64_t row, bool stores_lse) const {
    const int64_t head = row % heads;
    const int64_t token = row / heads % tokens;
    const int64_t batch = row / heads / tokens;
    LogSum sum = parts[0].weights(batch, token, head);
    const LogSum second = parts[1].weights(batch, token, head);
    const float first_total = sum.total;
    const LogSum::Shrink shrink = sum.add(second, kLog2E);
    const RowEnd end = end_row(sum, kLog2E);
    if (stores_lse) merged.lse_at(batch, token, head) = end.lse;
    return {{parts[0].out.offset(batch, token, head), parts[1].out.offset(batch, token, head)},
            {first_total * shrink.own * end.factor, second.total * shrink.other * end.factor},
            merged.out.offset(batch, token, head)};
  }
};

void run_cuda(const Context& context, const MergeParams& params);
template <Isa>
void run_cpu(const MergeParams& params);

}  // namespace skiptile::attention
