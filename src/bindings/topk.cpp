#include "skiptile/topk.h"

#include "bindings/ffi.h"
#include "topk/block_scores/block_scores.h"

namespace skiptile::topk {
namespace {

using OptionalTensor = std::optional<Tensor>;

// Python's Config, with each choice as its number. Graphs that were exported with the first release
// hold only seven fields.
Config config_of(ffi::Integers fields) {
  if (fields.size() != 7 && fields.size() != 10) {
    throw Error(Error::Kind::kValue, "topk: a config has 10 fields");
  }
  Config config{fields[0],
                fields[1],
                fields[2],
                fields[3],
                fields[4],
                fields[5],
                fields[6] != 0 ? Pooling::kSum : Pooling::kMax};
  if (fields.size() == 7) return config;
  config.coarse = fields[7];
  config.dense_len = fields[8];
  config.indexer = static_cast<Indexer>(fields[9]);
  return config;
}

std::optional<Pages> pages_of(const OptionalTensor& page_table, const OptionalTensor& lengths) {
  if (!page_table || !lengths) return std::nullopt;
  return Pages{*page_table, *lengths};
}

std::optional<CompressedKeys> pair_of(const OptionalTensor& keys, const OptionalTensor& offsets) {
  if (!keys || !offsets) return std::nullopt;
  return CompressedKeys{*keys, *offsets};
}

void pool_scores(const Context& context, const Tensor& scores, const Tensor& out,
                 const OptionalTensor& cu_q, const OptionalTensor& cu_k, int64_t max_q,
                 int64_t max_k, ffi::Integers config) {
  block_scores(context, scores, config_of(config), out, {cu_q, cu_k, max_q, max_k});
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

void compress(const Context& context, const Tensor& k, const Tensor& keys, const Tensor& offsets,
              const OptionalTensor& cu_q, const OptionalTensor& cu_k, int64_t max_q, int64_t max_k,
              ffi::Integers config) {
  compress_keys(context, k, config_of(config), {keys, offsets}, {cu_q, cu_k, max_q, max_k});
}

void select_blocks(const Context& context, const Tensor& q, const Tensor& k,
                   const OptionalTensor& keys, const OptionalTensor& offsets, const Tensor& out,
                   std::optional<float> scale, const OptionalTensor& cu_q,
                   const OptionalTensor& cu_k, int64_t max_q, int64_t max_k, ffi::Integers fields) {
  const Config config = config_of(fields);
  const Options options{{cu_q, cu_k, max_q, max_k}, scale, pair_of(keys, offsets)};
  const ffi::Scratch scratch(context, select_workspace_bytes(q, k, config, options));
  select(context, q, k, config, out, scratch.workspace(), options);
}

void attend_blocks(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                   const Tensor& blocks, const Tensor& out, const OptionalTensor& lse,
                   std::optional<float> scale, const OptionalTensor& cu_q,
                   const OptionalTensor& cu_k, int64_t max_q, int64_t max_k, ffi::Integers fields,
                   const OptionalTensor& key_mask) {
  const Config config = config_of(fields);
  const Options options{{cu_q, cu_k, max_q, max_k}, scale, std::nullopt, lse, key_mask};
  const ffi::Scratch scratch(context, attend_workspace_bytes(q, k, config, options));
  attend(context, q, k, v, blocks, config, out, scratch.workspace(), options);
}

void select_and_attend(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                       const OptionalTensor& keys, const OptionalTensor& offsets, const Tensor& out,
                       const OptionalTensor& lse, std::optional<float> scale,
                       const OptionalTensor& cu_q, const OptionalTensor& cu_k, int64_t max_q,
                       int64_t max_k, ffi::Integers fields) {
  const Config config = config_of(fields);
  const Options options{{cu_q, cu_k, max_q, max_k}, scale, pair_of(keys, offsets), lse};
  const ffi::Scratch scratch(context, attention_workspace_bytes(q, k, config, options));
  attention(context, q, k, v, config, out, scratch.workspace(), options);
}

void update(const Context& context, const Tensor& k, const Tensor& v, const Tensor& compressed,
            const Tensor& page_table, const Tensor& starts, const Tensor& lengths,
            ffi::Integers config) {
  update_compressed(context, {k, v, compressed}, page_table, starts, lengths, config_of(config));
}

void decode_step(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                 const Tensor& compressed, const Tensor& page_table, const Tensor& lengths,
                 const Tensor& out, const OptionalTensor& lse, std::optional<float> scale,
                 ffi::Integers fields) {
  const Config config = config_of(fields);
  const PagedCache cache{k, v, compressed};
  const ffi::Scratch scratch(context,
                             decode_workspace_bytes(q, cache, page_table, lengths, config));
  decode(context, q, cache, page_table, lengths, config, out, scratch.workspace(), {scale, lse});
}

void decode_listed(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                   const Tensor& page_table, const Tensor& lengths, const Tensor& blocks,
                   const OptionalTensor& key_mask, const Tensor& out, const OptionalTensor& lse,
                   std::optional<float> scale, ffi::Integers fields) {
  const Config config = config_of(fields);
  const PagedCache cache{k, v};
  const DecodeOptions options{scale, lse, blocks, key_mask};
  const ffi::Scratch scratch(
      context, decode_workspace_bytes(q, cache, page_table, lengths, config, options));
  decode(context, q, cache, page_table, lengths, config, out, scratch.workspace(), options);
}

void select_by_indexer(const Context& context, const Tensor& q, const Tensor& k,
                       const OptionalTensor& offsets, const OptionalTensor& key_mask,
                       const Tensor& out, const OptionalTensor& page_table,
                       const OptionalTensor& lengths, const OptionalTensor& cu_q,
                       const OptionalTensor& cu_k, int64_t max_q, int64_t max_k,
                       ffi::Integers fields) {
  const Config config = config_of(fields);
  const IndexedOptions options{
      {cu_q, cu_k, max_q, max_k}, pages_of(page_table, lengths), offsets, key_mask};
  const ffi::Scratch scratch(context, select_indexed_workspace_bytes(q, k, config, options));
  select_indexed(context, q, k, config, out, scratch.workspace(), options);
}

void three_branches(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                    const Tensor& k_compressed, const Tensor& v_compressed, const Tensor& gates,
                    const OptionalTensor& k_window, const OptionalTensor& v_window,
                    const Tensor& out, int64_t window, std::optional<float> scale,
                    const OptionalTensor& page_table, const OptionalTensor& lengths,
                    const OptionalTensor& cu_q, const OptionalTensor& cu_k, int64_t max_q,
                    int64_t max_k, ffi::Integers fields) {
  const Config config = config_of(fields);
  const NsaInputs inputs{q, k, v, k_compressed, v_compressed, gates, k_window, v_window};
  const NsaOptions options{
      {cu_q, cu_k, max_q, max_k}, pages_of(page_table, lengths), window, scale};
  const ffi::Scratch scratch(context, nsa_workspace_bytes(inputs, config, options));
  nsa(context, inputs, config, out, scratch.workspace(), options);
}

}  // namespace

SKIPTILE_EXPORT(topk_block_scores, pool_scores)
SKIPTILE_EXPORT(topk_transform_score, transform)
SKIPTILE_EXPORT(topk_compress_keys, compress)
SKIPTILE_EXPORT(topk_select, select_blocks)
SKIPTILE_EXPORT(topk_attend, attend_blocks)
SKIPTILE_EXPORT(topk_attention, select_and_attend)
SKIPTILE_EXPORT(topk_update_compressed, update)
SKIPTILE_EXPORT(topk_decode, decode_step)
SKIPTILE_EXPORT(topk_decode_listed, decode_listed)
SKIPTILE_EXPORT(topk_select_indexed, select_by_indexer)
SKIPTILE_EXPORT(topk_nsa, three_branches)

}  // namespace skiptile::topk
