// One attention layer with no Python: norm and RoPE, causal attention, and a 2:4 projection. It
// runs on the CPU. For a GPU, pass bf16 device memory, and a Context with that device and a stream.
#include <skiptile/attention.h>
#include <skiptile/rope.h>
#include <skiptile/sparse24.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <deque>
#include <random>
#include <vector>

namespace {

using skiptile::DType;
using skiptile::Tensor;
namespace attention = skiptile::attention;
namespace rope = skiptile::rope;
namespace sparse24 = skiptile::sparse24;

constexpr int64_t kTokens = 256;
constexpr int64_t kHeads = 4;
constexpr int64_t kHeadDim = 64;
constexpr int64_t kWidth = kHeads * kHeadDim;

// skiptile allocates nothing: its tensors are views of the caller's memory.
class Memory {
 public:
  Tensor zeros(std::initializer_list<int64_t> shape, DType dtype = DType::kFloat32) {
    Tensor tensor = Tensor::contiguous(nullptr, dtype, shape);
    tensor.data = workspace(tensor.elements() * skiptile::size_of(dtype)).data;
    return tensor;
  }

  Tensor random(std::initializer_list<int64_t> shape) {
    const Tensor tensor = zeros(shape);
    std::generate_n(static_cast<float*>(tensor.data), tensor.elements(),
                    [&] { return normal_(engine_); });
    return tensor;
  }

  skiptile::Workspace workspace(size_t bytes) {
    return {buffers_.emplace_back(bytes).data(), bytes};
  }

 private:
  std::deque<std::vector<std::byte>> buffers_;
  std::mt19937 engine_{std::random_device{}()};
  std::normal_distribution<float> normal_;
};

float* floats(const Tensor& tensor) { return static_cast<float*>(tensor.data); }

rope::Tables rope_tables(Memory& memory) {
  constexpr int64_t kFrequencies = kHeadDim / 2;
  const rope::Tables tables{memory.zeros({kTokens, kFrequencies}),
                            memory.zeros({kTokens, kFrequencies})};
  for (int64_t at = 0; at < kTokens * kFrequencies; ++at) {
    const int64_t position = at / kFrequencies;
    const double exponent = static_cast<double>(at % kFrequencies) / kFrequencies;
    const double angle = static_cast<double>(position) / std::pow(10000.0, exponent);
    floats(tables.cos)[at] = static_cast<float>(std::cos(angle));
    floats(tables.sin)[at] = static_cast<float>(std::sin(angle));
  }
  return tables;
}

sparse24::PackedWeight packed(const skiptile::Context& context, Memory& memory,
                              const Tensor& pruned) {
  const Tensor values = memory.zeros({kWidth, kWidth / 2});
  const Tensor meta = memory.zeros({kWidth, kWidth / 32}, DType::kInt32);
  sparse24::compress(context, pruned, values, meta);
  const auto shape = sparse24::packed_shape(kWidth, kWidth, DType::kFloat32, context.device);
  const Tensor data = memory.zeros({shape[0], shape[1], shape[2]});
  sparse24::pack(context, values, meta, data);
  return {data, kWidth, kWidth};
}

// Returns whether the first result is right.
bool run_layer() {
  const skiptile::Context cpu;
  Memory memory;

  // Four query heads share one key head and one value head, all in one buffer.
  const Tensor qkv = memory.random({1, kTokens, kHeads + 2, kHeadDim});
  const Tensor q = qkv.slice(2, 0, kHeads);
  const Tensor k = qkv.slice(2, kHeads, kHeads + 1);
  const Tensor v = qkv.slice(2, kHeads + 1, kHeads + 2);
  rope::norm_apply(cpu, q, k,
                   {.q_weight = memory.random({kHeadDim}), .k_weight = memory.random({kHeadDim})},
                   rope_tables(memory));

  const Tensor attended = memory.zeros({1, kTokens, kHeads, kHeadDim});
  attention::dense(cpu, q, k, v, attended, memory.workspace(attention::workspace_bytes(q, k)),
                   {.causal = true});

  const Tensor weight = memory.zeros({kWidth, kWidth});
  sparse24::prune(cpu, memory.random({kWidth, kWidth}), std::nullopt, weight);
  const Tensor x = Tensor::contiguous(attended.data, DType::kFloat32, {kTokens, kWidth});
  const Tensor out = memory.zeros({kTokens, kWidth});
  sparse24::linear(cpu, x, packed(cpu, memory, weight), out,
                   memory.workspace(sparse24::linear_workspace_bytes(x)));

  // The first token sees only itself, so each of its heads gives its v.
  float expected = 0;
  for (int64_t at = 0; at < kWidth; ++at) expected += floats(weight)[at] * floats(v)[at % kHeadDim];
  std::printf("out[0][0] is %g, and should be %g\n", floats(out)[0], expected);
  return std::abs(floats(out)[0] - expected) < 1e-3F;
}

}  // namespace

int main() {
  try {
    return run_layer() ? 0 : 1;
  } catch (const skiptile::Error& error) {
    std::puts(error.what());
    return 1;
  }
}
