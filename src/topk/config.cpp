#include "topk/config.h"

namespace skiptile::topk {

Config Config::minicpm4() { return {.coarse = 4, .dense_len = 8192}; }

Config Config::minimax_m3() {
  return {.kernel = 1,
          .stride = 1,
          .block = 128,
          .topk = 16,
          .init_blocks = 0,
          .local_blocks = 1,
          .indexer = Indexer::kLogit};
}

Config Config::qwen4() {
  return {.kernel = 4,
          .stride = 4,
          .block = 4,
          .topk = 512,
          .init_blocks = 0,
          .local_blocks = 0,
          .indexer = Indexer::kRelu};
}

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
  check.in_range("coarse", config.coarse, 1, kMaxKeys);
  check.in_range("dense_len", config.dense_len, 0);
  // So that a query which has to choose sees at least one coarse key.
  check.require(
      config.coarse == 1 || ceil_div(config.coarse * config.kernel, config.block) <= config.topk,
      "coarse times kernel is ", config.coarse * config.kernel,
      ", but must be at most topk times block");
  check.require(config.indexer == Indexer::kNone ||
                    (config.kernel == config.stride && config.pooling == Pooling::kMax &&
                     config.coarse == 1 && config.dense_len == 0),
                "with an indexer, kernel must equal stride, and pooling, coarse and dense_len "
                "must keep their defaults");
}

}  // namespace skiptile::topk
