#include "topk/attend/head_group.h"

namespace skiptile::topk {

template <>
void run_cpu<cpu::kIsa>(const AttendParams& params) {
  for_each_group(params, [&](const QueryTile& tile, int kv_head) {
    HeadGroup group(params, tile, kv_head);
    group.attend_listed();
    for (int member = 0; member < params.group; ++member) {
      group.write(member, group.finish(member));
      params.store_lse(group.offset_in(params.lse, member), group.log2_sum(member));
    }
  });
}

template <>
void run_cpu<cpu::kIsa>(const PrepareParams& params) {
  for (int index = 0; params.segments != nullptr && index < params.sequences.count(); ++index) {
    params.write_segment(index);
  }
  for (int row = 0; row < params.rows; ++row) params.clear_if_outside(row, 0, 1);
}

}  // namespace skiptile::topk
