#include "topk/config.h"

namespace skiptile::topk {

void check_config(const Checker& check, const Config& config) {
  constexpr int64_t kMaxKeys = 1 << 20;
  check.in_range("stride", config.stride, 1, kMaxKeys);
  check.in_range("kernel", config.kernel, 1, kMaxKeys);
  check.in_range("block", config.block, 1, kMaxKeys);
  check.in_range("topk", config.topk, 1);
  check.in_range("init_blocks", config.init_blocks, 0, 1 << 29);
  check.in_range("local_blocks", config.local_blocks, 0, 1 << 29);
  check.require(config.kernel % config.stride == 0, "kernel is ", config.kernel,
                ", but must be a multiple of stride ", config.stride);
  check.require(config.block % config.stride == 0, "block is ", config.block,
                ", but must be a multiple of stride ", config.stride);
  check.require(config.init_blocks + config.local_blocks <= config.topk,
                "init_blocks + local_blocks is ", config.init_blocks, " + ", config.local_blocks,
                ", but must be at most topk ", config.topk);
}

}  // namespace skiptile::topk
