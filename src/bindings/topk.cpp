#include "skiptile/topk.h"

#include "bindings/ffi.h"
#include "topk/block_scores.h"

namespace skiptile::topk {
namespace {

using OptionalTensor = std::optional<Tensor>;

void pool_scores(const Context& context, const Tensor& scores, const OptionalTensor& cu_seqlens_q,
                 const OptionalTensor& cu_seqlens_k, const Tensor& out, int64_t max_seqlen_q,
                 int64_t max_seqlen_k, int64_t kernel, int64_t stride, int64_t block, int64_t topk,
                 int64_t init_blocks, int64_t local_blocks, std::string_view pooling) {
  const Config config{kernel,
                      stride,
                      block,
                      topk,
                      init_blocks,
                      local_blocks,
                      pooling == "sum" ? Pooling::kSum : Pooling::kMax};
  block_scores(context, scores, config, out,
               {cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k});
}

void transform(const Context& context, const Tensor& scores, const Tensor& cu_seqlens_q,
               const Tensor& out, int64_t kernel, int64_t stride, int64_t block,
               int64_t init_blocks, int64_t local_blocks) {
  const Config config{.kernel = kernel,
                      .stride = stride,
                      .block = block,
                      .init_blocks = init_blocks,
                      .local_blocks = local_blocks};
  transform_score(context, scores, config, cu_seqlens_q, out);
}

}  // namespace

SKIPTILE_EXPORT(topk_block_scores, pool_scores)
SKIPTILE_EXPORT(topk_transform_score, transform)

}  // namespace skiptile::topk
