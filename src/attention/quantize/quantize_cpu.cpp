#include "attention/quantize/quantize_cpu.h"

#include "attention/quantize/rounding_cpu.h"
#include "cpu/convert.h"
#include "cpu/threads.h"

namespace skiptile::attention {
inline namespace SKIPTILE_ISA {
namespace {

// Calls body(RealKeys, kv head, HeadChannels) for each kv head of each sequence.
template <class Body>
void for_heads(const EngineParams& params, const Body& body) {
  const Shape& shape = params.shape;
  const int64_t cost = int64_t{shape.keys} * (shape.head_dim + shape.value_dim) * 8;
  cpu::parallel_for_uneven(
      int64_t{params.sequence_count()} * shape.kv_heads, cost, [&](int64_t begin, int64_t end) {
        for (int64_t unit = begin; unit < end; ++unit) {
          body(RealKeys(params, static_cast<int>(unit / shape.kv_heads)),
               static_cast<int>(unit % shape.kv_heads), params.quantised.channels[unit]);
        }
      });
}

void read_key(const EngineParams& params, int batch, int token, int kv_head, float* key,
              float* value) {
  const auto read = [&](const Heads& tensor, int channels, float* row) {
    cpu::read_floats(tensor.data, params.key_dtype, tensor.offset(batch, token, kv_head),
                     tensor.channel_stride, channels, row);
  };
  read(params.k, params.shape.head_dim, key);
  read(params.v, params.shape.value_dim, value);
}

Heads rounded_heads(const EngineParams& params, int operand, bool placed) {
  const Shape& shape = params.shape;
  const QuantisedKeys& store = params.quantised;
  Heads heads;
  heads.token_stride = operand == 0 ? shape.head_dim : shape.value_dim;
  heads.head_stride = heads.token_stride * shape.keys;
  heads.batch_stride = heads.head_stride * store.head_index(shape, 1, false, 0);
  heads.data = store.rounded[operand] + heads.head_stride * store.head_index(shape, 0, placed, 0);
  return heads;
}

void round_block(const EngineParams& params, const RealKeys& real, int kv_head, bool placed,
                 int block, const HeadChannels& channels) {
  const int head_dim = params.shape.head_dim;
  const int value_dim = params.shape.value_dim;
  const int first = real.first_key(block);
  const auto row_of = [&](int operand, int key) {
    const Heads heads = rounded_heads(params, operand, placed);
    return static_cast<float*>(heads.data) + heads.offset(real.batch(), key, kv_head);
  };
  const int end = lesser(first + kBlockKeys, real.end());
  float largest[kKeyGroups] = {};
  for (int key = first; key < end; ++key) {
    float* k = row_of(0, key);
    float* v = row_of(1, key);
    if (!real.holds(key)) {
      memset(k, 0, head_dim * sizeof(float));
      memset(v, 0, value_dim * sizeof(float));
      continue;
    }
    read_key(params, real.batch(), placed ? params.order.original(key) : key, kv_head, k, v);
    float& of_group = largest[group_of(key - first)];
    for (int at = 0; at < head_dim; ++at) {
      k[at] -= channels.key_means[at];
      of_group = greater(of_group, std::abs(k[at]));
    }
    for (int at = 0; at < value_dim; ++at) {
      const float scale = channels.value_scales[at];
      v[at] = float8_e4m3_to_float(float_to_float8_e4m3(v[at] * (1 / scale))) * scale;
    }
  }
  for (int key = first; key < end; ++key) {
    round_to_int8(row_of(0, key), head_dim, largest[group_of(key - first)]);
  }
}

}  // namespace

void measure_channels(const EngineParams& params) {
  const Shape& shape = params.shape;
  for_heads(params, [&](const RealKeys& real, int kv_head, HeadChannels& channels) {
    double sums[kMaxHeadDim] = {};
    float largest[kMaxHeadDim] = {};
    int count = 0;
    for (int key = real.first_key(0); key < real.end(); ++key) {
      if (!real.holds(key)) continue;
      ++count;
      float k[kMaxHeadDim];
      float v[kMaxHeadDim];
      read_key(params, real.batch(), key, kv_head, k, v);
      for (int at = 0; at < shape.head_dim; ++at) sums[at] += k[at];
      for (int at = 0; at < shape.value_dim; ++at) {
        largest[at] = add_value(largest[at], std::abs(v[at]), true);
      }
    }
    for (int at = 0; at < kMaxHeadDim; ++at) {
      channels.key_means[at] = static_cast<float>(sums[at] / greater(count, 1));
      channels.value_scales[at] = value_scale(largest[at], count, true);
    }
  });
}

void round_keys(EngineParams& params) {
  const int orders = params.quantised.orders;
  for_heads(params, [&](const RealKeys& real, int kv_head, const HeadChannels& channels) {
    for (int order = 0; order < orders; ++order) {
      for (int block = 0; real.is_read(kv_head, order != 0) && block < real.blocks(); ++block) {
        round_block(params, real, kv_head, order != 0, block, channels);
      }
    }
  });
  params.key_dtype = DType::kFloat32;
  params.k = rounded_heads(params, 0, false);
  params.v = rounded_heads(params, 1, false);
  params.placed_k = rounded_heads(params, 0, orders > 1);
  params.placed_v = rounded_heads(params, 1, orders > 1);
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::attention
