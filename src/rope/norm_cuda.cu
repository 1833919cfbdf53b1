// A block takes one token. A few lanes hold a head in
// registers, eight channels each, so sums and rotation partners come by shuffle. Heads that do not
// fit that scheme go to a kernel that reads them twice.
#include <bit>

#include "cuda/bytes.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/warp.cuh"
#include "rope/norm.h"
#include "rope/rotation.cuh"

namespace skiptile::rope {
namespace {

constexpr int kPiece = 8;
constexpr int kTokensAhead = 512;  // about a wave of blocks
constexpr int kMaxThreads = 1024;
constexpr int kUsualThreads = 256;  // the most, unless a norm across heads needs one block

template <DType kType>
constexpr int kHeadsInFlight = kType == DType::kFloat32 ? 2 : 4;

// How many items each of q, k and v has. A block counts them in a row.
struct Counts {
  int queries;
  int keys;
  int values;

  SKIPTILE_HD int total() const { return queries + keys + values; }
};

// A head, or a warp's group of heads.
struct Item {
  enum Kind { kQuery, kKey, kValue, kNone };

  Kind kind;
  int index;

  __device__ Item(Counts counts, int counted) {
    const int rotated = counts.queries + counts.keys;
    kind = counted < counts.queries   ? kQuery
           : counted < rotated        ? kKey
           : counted < counts.total() ? kValue
                                      : kNone;
    index = counted - (kind == kQuery ? 0 : kind == kKey ? counts.queries : rotated);
  }

  __device__ const Heads& tensor(const NormParams& params) const {
    return kind == kQuery ? params.rotation.q : kind == kKey ? params.rotation.k : params.v;
  }
  __device__ const Heads& pages(const NormParams& params) const {
    return kind == kKey ? params.k_pages : params.v_pages;
  }
  __device__ float page_scale(const NormParams& params, int head) const {
    return (kind == kKey ? params.k_scale : params.v_scale)(head);
  }
  __device__ const NormWeight& weight(const NormParams& params) const {
    return kind == kQuery ? params.q_weight : params.k_weight;
  }
  __device__ bool rotated() const { return kind <= kKey; }
  __device__ bool normed(const NormParams& params) const {
    return rotated() && weight(params).data != nullptr;
  }
  __device__ bool cached(int slot) const { return slot >= 0 && (kind == kKey || kind == kValue); }
};

// Where an angle is kept. The gaps give neighbouring lanes different banks.
__host__ __device__ constexpr int angle_slot(int frequency) {
  return frequency + frequency / kPiece * 2;
}

// Returns false if one of this thread's frequencies has no table row.
__device__ __forceinline__ bool gather_angles(const ApplyParams& params, int batch, int token,
                                              float2* angles) {
#pragma unroll 1
  for (int frequency = threadIdx.x; frequency < params.frequencies; frequency += blockDim.x) {
    const int64_t row = params.row_of(params.axis_of(frequency), batch, token);
    if (row < 0) return false;
    angles[angle_slot(frequency)] = read_angle(params, row, frequency);
  }
  return true;
}

// Over aligned runs of `lanes` lanes, a power of two.
__device__ __forceinline__ float sum_lanes(float value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < gpu::kWarpSize; distance *= 2) {
    const float other = __shfl_xor_sync(gpu::kAllLanes, value, distance);
    if (distance < lanes) value += other;
  }
  return value;
}

__device__ __forceinline__ float sum_warp(float value) { return sum_lanes(value, gpu::kWarpSize); }

__device__ __forceinline__ float squares_of(const float (&values)[kPiece]) {
  float sum = 0;
#pragma unroll
  for (const float value : values) sum = fmaf(value, value, sum);
  return sum;
}

// The block's sums of squares, of q and of k, from each warp's. A kernel calls this once.
__device__ __forceinline__ float2 sum_block(float2 of_warp) {
  __shared__ float2 parts[kMaxThreads / gpu::kWarpSize];
  const int lane = threadIdx.x % gpu::kWarpSize;
  if (lane == 0) parts[threadIdx.x / gpu::kWarpSize] = of_warp;
  __syncthreads();
  const float2 part = lane < blockDim.x / gpu::kWarpSize ? parts[lane] : float2{0, 0};
  return {sum_warp(part.x), sum_warp(part.y)};
}

// As good as a division within e4m3's range, where a product with the inverse would miss ties.
__device__ __forceinline__ float scaled_down(float value, float scale) {
  const float inverse = __fdividef(1, scale);
  const float rough = value * inverse;
  return fabsf(rough) < kLargestFloat8 ? fmaf(fmaf(-rough, scale, value), inverse, rough) : rough;
}

template <DType kType>
struct Piece {
  static constexpr int kVectors = kPiece / gpu::kPerVector<kType>;

  uint4 vectors[kVectors];

  __device__ static Piece packed(const float (&values)[kPiece]) {
    Piece piece;
#pragma unroll
    for (int at = 0; at < kVectors; ++at) {
      piece.vectors[at] = gpu::pack_vector<kType>(values + at * gpu::kPerVector<kType>);
    }
    return piece;
  }
  __device__ void unpack(float (&values)[kPiece]) const {
#pragma unroll
    for (int at = 0; at < kVectors; ++at) {
      gpu::unpack_vector<kType>(vectors[at], values + at * gpu::kPerVector<kType>);
    }
  }
  __device__ uint2 in_float8(float scale) const {
    float values[kPiece];
    unpack(values);
#pragma unroll
    for (float& value : values) value = scaled_down(value, scale);
    return {gpu::pack_float8({values[0], values[1], values[2], values[3]}, 1),
            gpu::pack_float8({values[4], values[5], values[6], values[7]}, 1)};
  }
};

template <DType kType>
__device__ __forceinline__ Piece<kType>& piece_at(void* data, int64_t offset) {
  return *reinterpret_cast<Piece<kType>*>(static_cast<Stored<kType>*>(data) + offset);
}

__device__ __forceinline__ void prefetch_factors(const NormWeight& weight, int64_t offset) {
  const int bytes = weight.dtype == DType::kFloat32 ? 4 : 2;
  ptx::prefetch_to_l1(static_cast<const char*>(weight.data) + offset * bytes);
}

__device__ __forceinline__ void read_factors(const NormParams& params, const NormWeight& weight,
                                             int64_t offset, float (&factors)[kPiece]) {
  const auto read = [&](auto piece) { piece.unpack(factors); };
  void* data = const_cast<void*>(weight.data);
  if (weight.dtype == DType::kBFloat16) {
    read(piece_at<DType::kBFloat16>(data, offset));
  } else if (weight.dtype == DType::kFloat16) {
    read(piece_at<DType::kFloat16>(data, offset));
  } else {
    read(piece_at<DType::kFloat32>(data, offset));
  }
#pragma unroll
  for (float& factor : factors) factor += params.weight_offset;
}

// Rotates one lane's channels. With half pairing lanes trade theirs, so a whole warp must call it.
template <bool kAdjacent>
class PieceRotation {
 public:
  __device__ PieceRotation(int channel, int frequencies, const float2* angles)
      : turns_(channel < 2 * frequencies),
        sign_(channel < frequencies ? -1 : 1),
        partner_(threadIdx.x % gpu::kWarpSize +
                 (channel < frequencies ? frequencies : -frequencies) / kPiece) {
    const int first = !turns_                 ? 0
                      : kAdjacent             ? channel / 2
                      : channel < frequencies ? channel
                                              : channel - frequencies;
    angles_ = reinterpret_cast<const float4*>(angles + angle_slot(first));
  }

  __device__ __forceinline__ void operator()(float (&values)[kPiece]) const {
    if constexpr (kAdjacent) {
      if (!turns_) return;
#pragma unroll
      for (int at = 0; at < kPiece; at += 4) {
        const float4 two = angles_[at / 4];
        turn(values[at], values[at + 1], two.x, two.y);
        turn(values[at + 2], values[at + 3], two.z, two.w);
      }
    } else {
#pragma unroll
      for (int at = 0; at < kPiece; at += 2) {
        const float4 two = angles_[at / 2];
        mix(values[at], two.x, two.y);
        mix(values[at + 1], two.z, two.w);
      }
    }
  }

 private:
  __device__ __forceinline__ void mix(float& value, float cos, float sin) const {
    const float mixed =
        fmaf(value, cos, sign_ * __shfl_sync(gpu::kAllLanes, value, partner_) * sin);
    value = turns_ ? mixed : value;
  }

  bool turns_;
  float sign_;
  int partner_;
  const float4* angles_;
};

// The grid's x counts tokens, and its y groups of warps. A head has 2^lane_shift lanes. All of a
// warp's heads are of one tensor, which keeps the choice of tensor out of the work for each head.
template <DType kType, bool kAdjacent>
__global__ void __launch_bounds__(kMaxThreads, 1)
    transform_in_registers(const __grid_constant__ NormParams params, const Counts warps,
                           const int lane_shift) {
  constexpr int kHeld = kHeadsInFlight<kType>;
  __shared__ alignas(16) float2 angles[angle_slot(kPiece * gpu::kWarpSize / 2)];
  const auto [batch, token] = params.rotation.tokens.divide(blockIdx.x);
  prefetch_positions(params.rotation, batch, token);
  if (params.slots.present()) ptx::prefetch_to_l1(params.slots.address(batch, token));
  // The shuffle tells the compiler that a warp agrees on it.
  const Item group(warps, __shfl_sync(gpu::kAllLanes,
                                      (blockIdx.y * blockDim.x + threadIdx.x) / gpu::kWarpSize, 0));
  const Heads& tensor = group.tensor(params);
  const int lanes = 1 << lane_shift;
  const int channel = (threadIdx.x & lanes - 1) * kPiece;
  const auto first_head = [&](unsigned thread) -> int {
    return ((group.index * gpu::kWarpSize + thread % gpu::kWarpSize) >> lane_shift) * kHeld;
  };
  const int first = first_head(threadIdx.x);
  const int count = channel < params.head_dim ? tensor.count - first : 0;
  const int64_t start = tensor.offset(batch, token, first) + channel;

  Piece<kType> held[kHeld] = {};
#pragma unroll
  for (int at = 0; at < kHeld; ++at) {
    if (at < count) held[at] = piece_at<kType>(tensor.data, start + at * tensor.head_stride);
  }
  // Registers allow too few loads in flight, so a later block's heads start toward L2 now.
  if (token + kTokensAhead < params.rotation.tokens.value()) {
    const int64_t later = start + kTokensAhead * tensor.token_stride;
#pragma unroll
    for (int at = 0; at < kHeld; ++at) {
      if (at < count) {
        ptx::prefetch_to_l2(&piece_at<kType>(tensor.data, later + at * tensor.head_stride));
      }
    }
  }
  const NormWeight& weight = group.weight(params);
  const bool normed = group.normed(params);
  const int64_t first_factor = first * weight.head_stride + channel;
  if (normed && count > 0) prefetch_factors(weight, first_factor);
  const bool good = gather_angles(params.rotation, batch, token, angles);
  const int slot = params.slot_of(batch, token);
  if (!__syncthreads_and(good && slot != NormParams::kBadSlot)) return;

  float all_squares = 0;
  if (params.across_heads) {
#pragma unroll
    for (const Piece<kType>& piece : held) {
      float values[kPiece];
      piece.unpack(values);
      all_squares += squares_of(values);
    }
    const float own = sum_warp(all_squares);
    const float2 totals =
        sum_block({group.kind == Item::kQuery ? own : 0, group.kind == Item::kKey ? own : 0});
    all_squares = group.kind == Item::kQuery ? totals.x : totals.y;
  }

  if (group.rotated()) {
    float factors[kPiece] = {};
    const PieceRotation<kAdjacent> rotate(channel, params.rotation.frequencies, angles);
#pragma unroll
    for (int at = 0; at < kHeld; ++at) {
      float values[kPiece];
      held[at].unpack(values);
      if (normed) {
        if ((at == 0 || params.across_heads) && at < count) {
          read_factors(params, weight, first_factor + at * weight.head_stride, factors);
        }
        const float scale = params.scale(
            weight, params.across_heads ? all_squares : sum_lanes(squares_of(values), lanes));
#pragma unroll
        for (int one = 0; one < kPiece; ++one) values[one] *= scale * factors[one];
      }
      rotate(values);
      held[at] = Piece<kType>::packed(values);
      if (at < count) piece_at<kType>(tensor.data, start + at * tensor.head_stride) = held[at];
    }
  }
  if (!group.cached(slot)) return;
  const Heads& pages = group.pages(params);
  const unsigned thread = gpu::fresh_thread_index();
  const int64_t cached =
      params.cache_offset(pages, slot, first_head(thread)) + (thread & lanes - 1) * kPiece;
  if (!params.float8_pages) {
#pragma unroll
    for (int at = 0; at < kHeld; ++at) {
      if (at < count) piece_at<kType>(pages.data, cached + at * pages.head_stride) = held[at];
    }
    return;
  }
#pragma unroll
  for (int at = 0; at < kHeld; ++at) {
    if (at >= count) return;
    *reinterpret_cast<uint2*>(static_cast<uint8_t*>(pages.data) + cached + at * pages.head_stride) =
        held[at].in_float8(group.page_scale(params, first_head(thread) + at));
  }
}

// For any shape and strides: a warp takes a head at a time, and a lane a pair of channels.
template <DType kType>
__global__ void __launch_bounds__(kUsualThreads)
    transform_in_memory(const __grid_constant__ NormParams params, const Counts heads) {
  using Element = Stored<kType>;
  __shared__ float2 angles[angle_slot(kMaxFrequencies)];
  const ApplyParams& rotation = params.rotation;
  const auto [batch, token] = rotation.tokens.divide(blockIdx.x);
  const int slot = params.slot_of(batch, token);
  const bool good = gather_angles(rotation, batch, token, angles);
  if (!__syncthreads_and(good && slot != NormParams::kBadSlot)) return;

  const int lane = threadIdx.x % gpu::kWarpSize;
  const auto for_own_heads = [&, batch = batch, token = token](const auto& body) {
    for (int counted = threadIdx.x / gpu::kWarpSize;; counted += kUsualThreads / gpu::kWarpSize) {
      const Item head(heads, counted);
      if (head.kind == Item::kNone) return;
      const Heads& tensor = head.tensor(params);
      body(head, static_cast<Element*>(tensor.data) + tensor.offset(batch, token, head.index),
           tensor.channel_stride);
    }
  };
  const auto own_squares = [&](const Element* channels, int64_t stride) {
    float sum = 0;
    for (int at = lane; at < params.head_dim; at += gpu::kWarpSize) {
      const float value = load_float(channels, kType, at * stride);
      sum = fmaf(value, value, sum);
    }
    return sum;
  };

  float2 totals{0, 0};
  if (params.across_heads) {
    for_own_heads([&](Item head, Element* channels, int64_t stride) {
      if (head.kind == Item::kQuery) totals.x += own_squares(channels, stride);
      if (head.kind == Item::kKey) totals.y += own_squares(channels, stride);
    });
    totals = sum_block({sum_warp(totals.x), sum_warp(totals.y)});
  }
  for_own_heads([&](Item head, Element* channels, int64_t stride) {
    const NormWeight& weight = head.weight(params);
    const float squares = !params.across_heads        ? sum_warp(own_squares(channels, stride))
                          : head.kind == Item::kQuery ? totals.x
                                                      : totals.y;
    const float scale = params.scale(weight, squares);
    const auto normed = [&](int channel) {
      const float value = load_float(channels, kType, channel * stride);
      if (weight.data == nullptr) return value;
      const int64_t at = head.index * weight.head_stride + channel * weight.stride;
      return value * (scale * (load_float(weight.data, weight.dtype, at) + params.weight_offset));
    };
    const int frequencies = rotation.frequencies;
    __syncwarp();
    for (int at = lane; head.rotated() && at < frequencies; at += gpu::kWarpSize) {
      const int at_x = rotation.adjacent ? 2 * at : at;
      const int at_y = at_x + (rotation.adjacent ? 1 : frequencies);
      float x = normed(at_x);
      float y = normed(at_y);
      turn(x, y, angles[angle_slot(at)].x, angles[angle_slot(at)].y);
      store_float(channels, kType, at_x * stride, x);
      store_float(channels, kType, at_y * stride, y);
    }
    for (int at = 2 * frequencies + lane; head.normed(params) && at < params.head_dim;
         at += gpu::kWarpSize) {
      store_float(channels, kType, at * stride, normed(at));
    }
    __syncwarp();
    if (!head.cached(slot)) return;
    const Heads& pages = head.pages(params);
    const int64_t cached = params.cache_offset(pages, slot, head.index);
    for (int at = lane; at < params.head_dim; at += gpu::kWarpSize) {
      const int64_t to = cached + at * pages.channel_stride;
      if (params.float8_pages) {
        static_cast<uint8_t*>(pages.data)[to] = float_to_float8_e4m3(scaled_down(
            load_float(channels, kType, at * stride), head.page_scale(params, head.index)));
      } else {
        static_cast<Element*>(pages.data)[to] = channels[at * stride];
      }
    }
  });
}

template <DType kType>
void launch_transform(const Context& context, const NormParams& params) {
  const ApplyParams& rotation = params.rotation;
  const unsigned tokens = gpu::grid_size(rotation.all_tokens);
  const int lane_shift = std::bit_width(static_cast<unsigned>(params.head_dim - 1) / kPiece);
  const Counts heads{rotation.q.count, rotation.k.count, params.v.count};
  const auto warps_for = [&](int count) {
    return ceil_div(ceil_div(count, kHeadsInFlight<kType>) << lane_shift, gpu::kWarpSize);
  };
  const Counts warps{warps_for(heads.queries), warps_for(heads.keys), warps_for(heads.values)};
  const int threads = warps.total() * gpu::kWarpSize;
  const bool in_pieces = params.vector_rows && params.head_dim % kPiece == 0 &&
                         params.head_dim <= kPiece * gpu::kWarpSize &&
                         rotation.frequencies * (rotation.adjacent ? 2 : 1) % kPiece == 0;
  if (!in_pieces || (params.across_heads && threads > kMaxThreads)) {
    return gpu::launch(context, transform_in_memory<kType>, {tokens, kUsualThreads}, params, heads);
  }
  const int groups = params.across_heads ? 1 : ceil_div(threads, kUsualThreads);
  gpu::launch(context,
              rotation.adjacent ? transform_in_registers<kType, true>
                                : transform_in_registers<kType, false>,
              {dim3(tokens, groups), dim3(ceil_div(warps.total(), groups) * gpu::kWarpSize)},
              params, warps, lane_shift);
}

}  // namespace

void run_cuda(const Context& context, const NormParams& params) {
  with_float_type(params.rotation.dtype,
                  [&](auto type) { launch_transform<type.value>(context, params); });
}

}  // namespace skiptile::rope
