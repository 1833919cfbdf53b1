#include "topk/attend/head_group.h"
#include "topk/nsa/nsa.h"

namespace skiptile::topk {
namespace {

void sum_branches(const NsaParams& params, const QueryTile& tile, int kv_head) {
  HeadGroup group(params, tile, kv_head);
  Channels sums[kMaxGroup];
  for (int member = 0; member < params.group; ++member) sums[member].clear(params);
  const auto add_gated = [&](Branch branch) {
    // The gates of a padding slot may hold anything.
    for (int member = 0; member < params.group && tile.first_position >= 0; ++member) {
      const float gate = params.gate(branch, tile, 0, kv_head * params.group + member);
      const float* result = group.finish(member).values;
      for (int at = 0; at < params.shape.head_dim; ++at)
        sums[member].values[at] += gate * result[at];
    }
    group.restart();
  };

  const int end = tile.first_position + 1;
  const engine::Interval windows{0, params.rules.windows_in(end)};
  const int64_t first = params.first_compressed(tile);
  group.attend(params.k_compressed, params.v_compressed, &windows, 1,
               [&](const Heads& tensor, int window) {
                 return params.window_place(tensor, tile.sequence, first, window, kv_head);
               });
  add_gated(Branch::kCompressed);
  group.attend_listed();
  add_gated(Branch::kSelected);
  const engine::Interval recent{greater(end, params.window) - params.window, end};
  group.attend_tokens(params.k_window, params.v_window, &recent, 1);
  add_gated(Branch::kWindow);
  for (int member = 0; member < params.group; ++member) group.write(member, sums[member]);
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const NsaParams& params) {
  for_each_group(params,
                 [&](const QueryTile& tile, int kv_head) { sum_branches(params, tile, kv_head); });
}

}  // namespace skiptile::topk
