#include "adaptive/choice.h"
#include "bindings/ffi.h"

namespace skiptile::adaptive {
namespace {

using OptionalTensor = std::optional<Tensor>;
using OptionalFloat = std::optional<float>;

void attend_showing(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                    const OptionalTensor& key_lengths, const OptionalTensor& mask,
                    const Tensor& out, const OptionalTensor& densities,
                    const OptionalTensor& errors, OptionalFloat tolerance, OptionalFloat density,
                    OptionalFloat scale, const OptionalTensor& query_order,
                    const OptionalTensor& key_order, const OptionalTensor& taken) {
  Options options{tolerance, density, key_lengths, mask, scale};
  if (densities && errors) options.report = {*densities, *errors};
  std::optional<Choice> choice;
  if (query_order && key_order && taken) choice = {*query_order, *key_order, *taken};
  const ffi::Scratch scratch(context, workspace_bytes(q, k, v, options));
  attend_and_show(context, q, k, v, out, scratch.workspace(), options, choice);
}

void attend(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
            const OptionalTensor& key_lengths, const OptionalTensor& mask, const Tensor& out,
            const OptionalTensor& densities, const OptionalTensor& errors, OptionalFloat tolerance,
            OptionalFloat density, OptionalFloat scale) {
  attend_showing(context, q, k, v, key_lengths, mask, out, densities, errors, tolerance, density,
                 scale, {}, {}, {});
}

}  // namespace

SKIPTILE_EXPORT(adaptive_attention, attend)
SKIPTILE_EXPORT(adaptive_attention_showing_choice, attend_showing)

}  // namespace skiptile::adaptive
