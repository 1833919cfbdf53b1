#include "attention/softmax/merge.h"

#include "attention/call.h"
#include "core/backend.h"

namespace skiptile::attention {
namespace {

ResultView check_result(const Checker& check, Argument out, Argument lse, const Tensor& like) {
  if (out.tensor == nullptr) return {};
  check.shaped(out, shape_of(like));
  check.dtype(out, kFloatTypes);
  check.shaped(lse, shape_of(like.transposed(-3, -2)).first(like.rank - 1));
  check.dtype(lse, kFloat32Only);
  return {Heads(batched(*out.tensor)), out.tensor->dtype,
          Heads(batched(lse.tensor->transposed(-2, -1).unsqueezed(-1)))};
}

}  // namespace

void merge(const Context& context, const Result& first, const std::optional<Result>& second,
           const Result& merged) {
  const Checker check("attention.merge", context);
  const std::optional<Tensor> second_out = second ? std::optional(second->out) : std::nullopt;
  const std::optional<Tensor> second_lse = second ? std::optional(second->lse) : std::nullopt;
  const Argument inputs[] = {
      {"outs", first.out}, {"lses", first.lse}, {"outs", second_out}, {"lses", second_lse}};
  const Argument outputs[] = {{"out", merged.out}, {"lse", merged.lse}};
  check.tensor(inputs[0], 3, 4);
  const Tensor& like = first.out;
  check.in_range("the head_dim of outs", like.size(-1), 1);
  const MergeParams params{{check_result(check, inputs[0], inputs[1], like),
                            check_result(check, inputs[2], inputs[3], like)},
                           check_result(check, outputs[0], outputs[1], like),
                           first.lse.elements(),
                           like.size(-3),
                           like.size(-2),
                           like.size(-1)};
  check.disjoint(outputs, inputs);
  if (params.rows != 0) run(context, params);
}

}  // namespace skiptile::attention
