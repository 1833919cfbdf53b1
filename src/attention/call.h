// What the four attention operations share: their common options, outputs and workspace.
#pragma once

#include "attention/forward/forward.h"
#include "skiptile/attention.h"

namespace skiptile::attention {

// Where the parts of a workspace begin. It follows from shapes alone, never from the GPU.
struct WorkspacePlan {
  size_t segments_at;
  size_t first_tiles_at;
  size_t key_marks_at;
  size_t partials_at;
  size_t bytes;

  // For a call whose shape and sequences are set. `tables` says whether it finds segments.
  WorkspacePlan(Device device, Shape shape, const SequenceMask& sequences, bool tables);
};

// What follows that in a call in 8 bits.
struct Int8Workspace {
  QuantisedKeys keys;
  float* near_lse = nullptr;
  size_t bytes;

  // `memory` may be null.
  Int8Workspace(Device device, const Shape& shape, int packed_sequences, void* memory);
};

class Call {
 public:
  // For q, k and v that have been checked. Packed ones have three dimensions.
  template <class Options>
  Call(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
       const Options& options)
      : Call(check, q, k, v, options.scale, options.lse, options.sinks) {
    set_reach(options.causal, options.window);
    set_softcap(options.softcap);
    if constexpr (requires { options.precision; }) precision_ = options.precision;
  }

  EngineCall& engine() { return engine_; }
  const Shape& shape() const { return engine_.shape; }
  SequenceMask& sequences() { return engine_.mask.sequences; }

  void set_mask(const Tensor& mask);

  // `inputs` are the tensors besides q and the sinks.
  void run_into(const Tensor& out, Workspace workspace, std::initializer_list<Argument> inputs);

 private:
  Call(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
       std::optional<float> scale, const std::optional<Tensor>& lse,
       const std::optional<Tensor>& sinks);

  void set_reach(bool causal, SlidingWindow window);
  void set_softcap(std::optional<float> softcap);
  void scale_before_softmax();
  void bind_outputs(const Tensor& out);
  // Returns the part that is used.
  Tensor bind_workspace(Workspace workspace);
  Int8Workspace int8_workspace(void* memory) const;
  void run_near_keys(float* lse);
  void run_engine(EngineCall& call) const;

  const Checker& check_;
  const Tensor& q_;
  const std::optional<Tensor>& lse_;
  const std::optional<Tensor>& sinks_;
  Precision precision_ = Precision::kDefault;
  void* int8_memory_ = nullptr;
  double scale_;  // without its sign
  EngineCall engine_;
};

// dense() on a part of the keys, for a caller whose own kernels may decide whether it is needed.
void dense_behind(Gate gate, const Context& context, const Tensor& q, const Tensor& k,
                  const Tensor& v, const Tensor& out, Workspace workspace,
                  const DenseOptions& options, KeyPart part = KeyPart::kAll);

// With a batch dimension, if it is packed.
inline Tensor batched(const Tensor& tensor) {
  return tensor.rank == 3 ? tensor.unsqueezed(0) : tensor;
}

}  // namespace skiptile::attention
