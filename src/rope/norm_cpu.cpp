// A head is widened to fp32, normalised and rotated there, and so rounded once.
#include "cpu/threads.h"
#include "rope/cpu_rotation.h"
#include "rope/norm.h"

namespace skiptile::rope {
namespace {

class Prologue {
 public:
  explicit Prologue(const NormParams& params) : params_(params), angles_(params.rotation, 0) {}

  void run(int batch, int token) {
    const ApplyParams& rotation = params_.rotation;
    const int slot = params_.slot_of(batch, token);
    angles_.announce(batch, token);
    angles_.load();
    transform(rotation.q, rotation.q.offset(batch, token, 0), params_.q_weight);
    transform(rotation.k, rotation.k.offset(batch, token, 0), params_.k_weight);
    if (slot == NormParams::kNoSlot) return;
    store(rotation.k, rotation.k.offset(batch, token, 0), params_.k_pages, params_.k_scale, slot);
    store(params_.v, params_.v.offset(batch, token, 0), params_.v_pages, params_.v_scale, slot);
  }

 private:
  void read(const Heads& heads, int64_t first) {
    cpu::read_floats(heads.data, params_.rotation.dtype, first, heads.channel_stride,
                     params_.head_dim, channels_);
  }

  float sum_of_squares() const {
    Floats sums = {};
    for (int at = 0; at < params_.head_dim; at += kLanes) {
      const auto values = cpu::load<Floats>(channels_ + at);
      sums += values * values;
    }
    float total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
    return total;
  }

  void transform(const Heads& heads, int64_t token_start, const NormWeight& weight) {
    const ApplyParams& rotation = params_.rotation;
    const bool normed = weight.data != nullptr;
    double all_squares = 0;
    for (int head = 0; normed && params_.across_heads && head < heads.count; ++head) {
      read(heads, token_start + head * heads.head_stride);
      all_squares += sum_of_squares();
    }
    for (int head = 0; head < heads.count; ++head) {
      const int64_t first = token_start + head * heads.head_stride;
      read(heads, first);
      if (normed) {
        if (head == 0 || params_.across_heads) {
          cpu::read_floats(weight.data, weight.dtype, head * weight.head_stride, weight.stride,
                           params_.head_dim, factors_);
        }
        const float squares =
            params_.across_heads ? static_cast<float>(all_squares) : sum_of_squares();
        normalise(params_.scale(weight, squares));
      }
      with_bool(rotation.adjacent, [&](auto adjacent) {
        rotate_rest<DType::kFloat32, adjacent>(channels_, 1, 0, rotation.frequencies, angles_);
      });
      cpu::write_floats(channels_, params_.head_dim, heads.data, rotation.dtype, first,
                        heads.channel_stride);
    }
  }

  void normalise(float scale) {
    const int count = params_.head_dim;
    const float offset = params_.weight_offset;
    for (int at = 0; at < count; ++at) channels_[at] *= scale * (factors_[at] + offset);
  }

  void store(const Heads& heads, int64_t token_start, const Heads& pages, const HeadScales& scales,
             int slot) {
    if (params_.float8_pages) return store_float8(heads, token_start, pages, scales, slot);
    with_float_type(params_.rotation.dtype, [&](auto type) {
      for (int head = 0; head < heads.count; ++head) {
        const auto* from =
            static_cast<const Stored<type>*>(heads.data) + (token_start + head * heads.head_stride);
        auto* to = static_cast<Stored<type>*>(pages.data) + params_.cache_offset(pages, slot, head);
        for (int at = 0; at < params_.head_dim; ++at) {
          to[at * pages.channel_stride] = from[at * heads.channel_stride];
        }
      }
    });
  }

  void store_float8(const Heads& heads, int64_t token_start, const Heads& pages,
                    const HeadScales& scales, int slot) {
    for (int head = 0; head < heads.count; ++head) {
      read(heads, token_start + head * heads.head_stride);
      auto* to = static_cast<uint8_t*>(pages.data) + params_.cache_offset(pages, slot, head);
      const float scale = scales(head);
      for (int at = 0; at < params_.head_dim; ++at) {
        to[at * pages.channel_stride] = float_to_float8_e4m3(channels_[at] / scale);
      }
    }
  }

  const NormParams& params_;
  Angles angles_;
  alignas(kCacheLine) float channels_[kMaxNormChannels] = {};  // zeros pad the last vector
  alignas(kCacheLine) float factors_[kMaxNormChannels];
};

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const NormParams& params) {
  const ApplyParams& rotation = params.rotation;
  const int64_t cost = int64_t{8} * params.head_dim * (rotation.q.count + rotation.k.count);
  cpu::parallel_for(rotation.all_tokens, cost, [&](int64_t begin, int64_t end) {
    Prologue prologue(params);
    for (int64_t index = begin; index < end; ++index) {
      const auto [batch, token] = rotation.tokens.divide(static_cast<int>(index));
      prologue.run(batch, token);
    }
  });
}

}  // namespace skiptile::rope
