#include "skiptile/video.h"

#include "bindings/ffi.h"
#include "video/density.h"
#include "video/placement.h"

namespace skiptile::video {
namespace {

template <auto kMove>
void move(const Context& context, const Tensor& x, const Tensor& head_kinds, const Tensor& out,
          int64_t frames, int64_t frame_tokens, int64_t text_tokens, bool text_first) {
  kMove(context, x, {frames, frame_tokens, text_tokens, text_first}, head_kinds, out);
}

// For skiptile.compat: the tensors are [batch, heads, tokens, head_dim], with the text last.
void place_qkv(const Context& context, Tensor query, Tensor key, Tensor value, Tensor query_out,
               Tensor key_out, Tensor value_out, const Tensor& head_kinds, int64_t text_tokens,
               int64_t frames, int64_t frame_tokens) {
  const Checker check("video.place", context);
  const Argument tensors[] = {{"query", query},     {"key", key},
                              {"value", value},     {"query_out", query_out},
                              {"key_out", key_out}, {"value_out", value_out}};
  check.tensor(tensors[0], 4);
  for (const Argument& tensor : tensors) check.shaped(tensor, shape_of(query));
  for (Tensor* tensor : {&query, &key, &value, &query_out, &key_out, &value_out}) {
    *tensor = tensor->transposed(1, 2);
  }
  move_tokens(check, Direction::kPlace, std::span(tensors).first(3), std::span(tensors).last(3),
              {frames, frame_tokens, text_tokens}, {"best_mask_idx", head_kinds});
}

using OptionalTensor = std::optional<Tensor>;

int64_t width_for(int64_t frames, int64_t frame_tokens, int64_t text_tokens, double density,
                  int64_t sink) {
  return half_width({frames, frame_tokens, text_tokens}, density, sink);
}

void profile_heads(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                   const OptionalTensor& text_lengths, const Tensor& out, int64_t frames,
                   int64_t frame_tokens, int64_t text_tokens, bool text_first, int64_t half_width,
                   int64_t sink, std::optional<float> scale, int64_t samples, int64_t seed) {
  const Layout layout{frames, frame_tokens, text_tokens, text_first};
  const Options options{half_width, sink,    text_lengths,
                        scale,      samples, static_cast<uint64_t>(seed)};
  const ffi::Scratch scratch(context, profile_workspace_bytes(q, layout, options));
  profile(context, q, k, v, layout, out, scratch.workspace(), options);
}

void attend(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
            const OptionalTensor& text_lengths, const OptionalTensor& head_kinds, const Tensor& out,
            int64_t frames, int64_t frame_tokens, int64_t text_tokens, bool text_first,
            int64_t half_width, int64_t sink, std::optional<float> scale, int64_t samples,
            int64_t seed, Precision precision) {
  const Layout layout{frames, frame_tokens, text_tokens, text_first};
  const Options options{half_width, sink, text_lengths, scale, samples, static_cast<uint64_t>(seed),
                        precision};
  const ffi::Scratch scratch(context, attention_workspace_bytes(q, k, layout, options));
  attention(context, q, k, v, layout, head_kinds, out, scratch.workspace(), options);
}

double density(int64_t frames, int64_t frame_tokens, int64_t text_tokens, int64_t half_width,
               int64_t sink) {
  return density_of({frames, frame_tokens, text_tokens}, half_width, sink);
}

}  // namespace

SKIPTILE_EXPORT(video_density, density)
SKIPTILE_EXPORT(video_place, move<place>)
SKIPTILE_EXPORT(video_restore, move<restore>)
SKIPTILE_EXPORT(video_place_qkv, place_qkv)
SKIPTILE_EXPORT(video_half_width, width_for)
SKIPTILE_EXPORT(video_profile, profile_heads)
SKIPTILE_EXPORT(video_attention, attend)

}  // namespace skiptile::video
