// The C++ API of release 421133d, as programs may use it. Most of this test is that it compiles.
#include <gtest/gtest.h>

#include <type_traits>

#include "skiptile/attention.h"
#include "skiptile/rope.h"
#include "skiptile/sparse24.h"
#include "skiptile/topk.h"
#include "skiptile/video.h"

namespace skiptile {
namespace {

// Never called. Each line is the longest form of a call, and each struct has all of its fields.
[[maybe_unused]] void use_attention(const Context& c, const Tensor& t, Workspace w) {
  using namespace attention;
  w.bytes = workspace_bytes(t, t);
  dense(c, t, t, t, t, w, {.causal = true, .key_lengths = t, .scale = 1, .lse = t});
  dense(c, t, t, t, t, w, DenseOptions{true, t, 1, t});
  block_sparse(c, t, t, t, t, t, w, {.block_size = 64, .causal = true, .scale = 1, .lse = t});
  block_sparse(c, t, t, t, t, t, w, BlockSparseOptions{64, true, 1, t});
}

[[maybe_unused]] void use_rope(const Context& c, const Tensor& t, std::span<const int64_t> axes) {
  using namespace rope;
  for (const AxisLayout layout : {AxisLayout::kChunked, AxisLayout::kInterleaved,
                                  AxisLayout::kRoundRobin, AxisLayout::kErnie}) {
    static_assert(std::is_same_v<decltype(axis_map(layout, axes)), std::vector<int64_t>>);
  }
  apply(c, t, t, t, t, {.positions = t, .axes = axes, .axes_tensor = t, .pairing = Pairing::kHalf});
  const Norm norm{.q_weight = t, .k_weight = t, .eps = 1, .across_heads = true, .weight_offset = 1};
  norm_apply(c, t, t, norm, Tables{.cos = t, .sin = t},
             ApplyOptions{t, axes, t, Pairing::kAdjacent},
             CacheWrite{.v = t, .k_pages = t, .v_pages = t, .slots = t});
  static_assert(std::is_same_v<decltype(prefill_rows(c, t, t)), int64_t>);
  gather_prefill(c, t, t, t);
  gather_decode(c, t, t, t);
}

[[maybe_unused]] void use_sparse24(const Context& c, const Tensor& t, Workspace w) {
  using namespace sparse24;
  const PackedWeight weight{
      .data = t, .rows = packed_shape(1, 4, t.dtype, t.device)[2], .columns = 4};
  prune(c, t, t, t);
  compress(c, t, t, t);
  decompress(c, t, t, t);
  mask(c, t, t);
  add_product(c, t, t, t, t);
  pack(c, t, t, t);
  unpack(c, weight, t, t);
  w.bytes = linear_workspace_bytes(t);
  linear(c, t, weight, t, w, LinearOptions{.bias = t, .scale = t, .x_scale = t});
}

[[maybe_unused]] void use_topk(const Context& c, const Tensor& t, Workspace w) {
  const topk::Config config{.kernel = 1,
                            .stride = 1,
                            .block = 1,
                            .topk = 1,
                            .init_blocks = 1,
                            .local_blocks = 1,
                            .pooling = topk::Pooling::kSum};
  const topk::Sequences packed{
      .cu_seqlens_q = t, .cu_seqlens_k = t, .max_seqlen_q = 1, .max_seqlen_k = 1};
  const topk::CompressedKeys keys{.keys = t, .offsets = t};
  const topk::Options options{.sequences = packed, .scale = 1, .compressed = keys, .lse = t};
  const topk::PagedCache cache{.k = t, .v = t, .compressed = t};
  topk::block_scores(c, t, config, t, packed);
  topk::compress_keys(c, t, config, keys, packed);
  w.bytes = topk::compressed_rows(1, config) + topk::select_workspace_bytes(t, t, config, options) +
            topk::attend_workspace_bytes(t, t, config, options) +
            topk::attention_workspace_bytes(t, t, config, options) +
            topk::decode_workspace_bytes(t, cache, t, t, config);
  topk::select(c, t, t, config, t, w, options);
  topk::attend(c, t, t, t, t, config, t, w, options);
  topk::attention(c, t, t, t, config, t, w, options);
  topk::update_compressed(c, cache, t, t, t, config);
  topk::decode(c, t, cache, t, t, config, t, w, topk::DecodeOptions{.scale = 1, .lse = t});
}

[[maybe_unused]] void use_video(const Context& c, const Tensor& t, Workspace w) {
  const video::Layout layout{.frames = 1, .frame_tokens = 1, .text_tokens = 1, .text_first = true};
  const video::Options options{.half_width = video::half_width(layout, 0.5, 1),
                               .sink = 1,
                               .text_lengths = t,
                               .scale = 1,
                               .samples = 1,
                               .seed = 1};
  video::place(c, t, layout, t, t);
  video::restore(c, t, layout, t, t);
  w.bytes = video::profile_workspace_bytes(t, layout, options) +
            video::attention_workspace_bytes(t, t, layout, options);
  video::profile(c, t, t, t, layout, t, w, options);
  video::attention(c, t, t, t, layout, t, t, w, options);
}

TEST(Release421133d, TensorsAndContexts) {
  FaultBuffer faults{.opaque = {}};
  const Context context{.device = Device::cpu(), .stream = nullptr, .faults = &faults};
  check(context);
  const Tensor tensor{.data = nullptr,
                      .dtype = DType::kBool,
                      .device = {Device::Kind::kCuda, 1},
                      .rank = 2,
                      .shape = {2, 3},
                      .strides = {3, 1}};
  EXPECT_TRUE(tensor.device == Device::cuda(1) && tensor.device != context.device);
  EXPECT_EQ(tensor.transposed(0, 1).unsqueezed(0).slice(1, 0, 0).stride(-1), 3);
  EXPECT_EQ(Tensor::contiguous(nullptr, DType::kInt8, {2, 3}, Device::cuda()).elements(), 6);
  EXPECT_EQ(Error(Error::Kind::kType, "").kind(), Error::Kind::kType);
  EXPECT_EQ(Tensor::kMaxRank, 6);
}

TEST(Release421133d, DTypesKeepTheirNumbers) {
  int number = 0;
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3,
                            DType::kFloat64, DType::kInt8, DType::kUInt8, DType::kInt16,
                            DType::kInt32, DType::kUInt32, DType::kInt64, DType::kBool}) {
    EXPECT_EQ(static_cast<int>(dtype), number++);
  }
}

TEST(Release421133d, AxesGoToAndFromSpans) {
  const int64_t sections[] = {1, 2};
  const std::vector<int64_t> axes = rope::axis_map(rope::AxisLayout::kChunked, sections);
  EXPECT_EQ(rope::axis_map(rope::AxisLayout::kChunked, {{1, 2}}), axes);
  EXPECT_EQ(rope::axis_map(rope::AxisLayout::kChunked, {sections, 2}), axes);
  EXPECT_EQ(rope::axis_map(rope::AxisLayout::kChunked, {sections, sections + 2}), axes);
  rope::ApplyOptions options{.axes = axes};
  options.axes = std::optional<std::span<const int64_t>>(axes);
  const std::span<const int64_t> back = *options.axes;
  EXPECT_EQ(std::vector(back.begin(), back.end()), (std::vector<int64_t>{0, 1, 1}));
}

}  // namespace
}  // namespace skiptile
