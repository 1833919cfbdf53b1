#include "adaptive/choice.h"
#include "adaptive/sketch/update.h"
#include "bindings/ffi.h"

namespace skiptile::adaptive {
namespace {

using OptionalTensor = std::optional<Tensor>;
using OptionalFloat = std::optional<float>;

void attend_showing(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                    const OptionalTensor& key_lengths, const OptionalTensor& mask,
                    const Tensor& out, const OptionalTensor& densities,
                    const OptionalTensor& errors, OptionalFloat tolerance, OptionalFloat density,
                    OptionalFloat scale, bool causal, Precision precision,
                    const OptionalTensor& query_order, const OptionalTensor& key_order,
                    const OptionalTensor& taken) {
  Options options{tolerance, density, key_lengths, mask, scale};
  options.causal = causal;
  options.precision = precision;
  if (densities && errors) options.report = {*densities, *errors};
  std::optional<Choice> choice;
  if (query_order && key_order && taken) choice = {*query_order, *key_order, *taken};
  const ffi::Scratch scratch(context, workspace_bytes(q, k, v, options));
  attend_and_show(context, q, k, v, out, scratch.workspace(), options, choice);
}

void attend(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
            const OptionalTensor& key_lengths, const OptionalTensor& mask, const Tensor& out,
            const OptionalTensor& densities, const OptionalTensor& errors, OptionalFloat tolerance,
            OptionalFloat density, OptionalFloat scale, bool causal, Precision precision) {
  attend_showing(context, q, k, v, key_lengths, mask, out, densities, errors, tolerance, density,
                 scale, causal, precision, {}, {}, {});
}

void update(const Context& context, const Tensor& k, const Tensor& v, const Tensor& sketch,
            const Tensor& page_table, const Tensor& starts, const Tensor& lengths) {
  update_sketch(context, {k, v, sketch}, page_table, starts, lengths);
}

void append_tokens(const Context& context, const Tensor& k, const Tensor& v, const Tensor& sketch,
                   const Tensor& new_k, const Tensor& new_v, const OptionalTensor& start_tensor,
                   const Tensor& lengths, int64_t start) {
  // transformers has heads first, and a transposition in Python costs as much as a launch.
  const auto tokens_first = [](const Tensor& x) { return x.rank == 4 ? x.transposed(1, 2) : x; };
  append(context, {k, v, sketch}, tokens_first(new_k), tokens_first(new_v), start, start_tensor,
         lengths);
}

void decode_step(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                 const Tensor& sketch, const Tensor& page_table, const Tensor& lengths,
                 const OptionalTensor& mask, const Tensor& out, const OptionalTensor& lse,
                 int64_t keys, OptionalFloat scale, const OptionalTensor& k_scale,
                 const OptionalTensor& v_scale) {
  const PagedCache cache{k, v, sketch};
  const DecodeOptions options{keys, mask, scale, lse, k_scale, v_scale};
  const ffi::Scratch scratch(context,
                             decode_workspace_bytes(q, cache, page_table, lengths, options));
  decode(context, q, cache, page_table, lengths, out, scratch.workspace(), options);
}

}  // namespace

SKIPTILE_EXPORT(adaptive_attention, attend)
SKIPTILE_EXPORT(adaptive_attention_showing_choice, attend_showing)
SKIPTILE_EXPORT(adaptive_update_sketch, update)
SKIPTILE_EXPORT(adaptive_append, append_tokens)
SKIPTILE_EXPORT(adaptive_decode, decode_step)

}  // namespace skiptile::adaptive
