// RMSNorm, the rotation and the write to a paged cache, in one pass.
#pragma once

#include <cmath>

#include "core/head_scales.h"
#include "rope/apply.h"

namespace skiptile::rope {

inline constexpr int kMaxNormChannels = 2 * kMaxFrequencies;  // in a head

// The norm of q or of k.
struct NormWeight {
  const void* data = nullptr;  // null for no norm
  DType dtype = DType::kFloat32;
  int64_t stride = 0;
  int64_t head_stride = 0;  // 0 unless the norm is across heads
  float inverse_count = 0;  // of the squares in a mean
};

struct NormParams {
  ApplyParams rotation;  // it may have no frequencies
  int head_dim;
  NormWeight q_weight;
  NormWeight k_weight;
  float eps;
  float weight_offset;
  bool across_heads;
  bool vector_rows;  // of every tensor but the tables

  Heads v;  // it has no heads unless there is a cache
  Heads k_pages;
  Heads v_pages;
  bool float8_pages;
  HeadScales k_scale;
  HeadScales v_scale;
  IndexView slots;  // [batch, tokens]
  Divisor page_size;
  int64_t slot_count;
  FaultSite bad_slot;

  static constexpr int kNoSlot = -1;
  static constexpr int kBadSlot = -2;

  // A bad one has been reported.
  SKIPTILE_HD int slot_of(int batch, int token) const {
    if (!slots.present()) return kNoSlot;
    const int64_t slot = slots(batch, token);
    if (slot >= kNoSlot && slot < slot_count) return static_cast<int>(slot);
    bad_slot.report(slot, token, batch, slot_count);
    return kBadSlot;
  }

  SKIPTILE_HD int64_t cache_offset(const Heads& pages, int slot, int head) const {
    const auto [page, row] = page_size.divide(slot);
    return pages.offset(page, row, head);
  }

  SKIPTILE_HD float scale(const NormWeight& weight, float squares) const {
    const float mean = squares * weight.inverse_count + eps;
#ifdef __CUDA_ARCH__
    return rsqrtf(mean);
#else
    return 1 / std::sqrt(mean);
#endif
  }
};

void run_cuda(const Context& context, const NormParams& params);
template <Isa>
void run_cpu(const NormParams& params);

}  // namespace skiptile::rope
