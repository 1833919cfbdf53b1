// A row of threads rotates one token. It starts its loads of q and k, and while they fly gathers the
// token's angles into shared memory, so every axis layout and table stride runs at the same speed.
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"
#include "rope/apply.h"

namespace skiptile::rope {
namespace {

constexpr int kBlockThreads = 128;
constexpr int kMaxTokenThreads = 256;

__device__ __forceinline__ void turn(float& x, float& y, float cos, float sin) {
  const float turned_x = fmaf(x, cos, -(y * sin));
  y = fmaf(y, cos, x * sin);
  x = turned_x;
}

// What a thread rotates at once: a vector from each half of the rotated channels. Both pairings
// find whole pairs in it, so they share their loads and stores.
template <DType kType>
struct VectorPiece {
  static constexpr int kPairs = gpu::kPerVector<kType>;

  uint4* address;
  uint4 low;
  uint4 high;
  int frequency;

  __device__ void load(const ApplyParams& params, Stored<kType>* head, int64_t, int piece) {
    frequency = piece * kPairs;
    address = reinterpret_cast<uint4*>(head) + piece;
    low = address[0];
    high = address[params.frequencies / kPairs];
  }

  __device__ void rotate(const ApplyParams& params, const float2* angles) {
    float channels[2 * kPairs];
    gpu::unpack_vector<kType>(low, channels);
    gpu::unpack_vector<kType>(high, channels + kPairs);
    if (params.adjacent) {
      const float2* first = angles + frequency / 2;
      const float2* second = first + params.frequencies / 2;
#pragma unroll
      for (int pair = 0; pair < kPairs; pair += 2) {
        const float2* two = pair < kPairs / 2 ? first + pair : second + (pair - kPairs / 2);
        const float4 angle = *reinterpret_cast<const float4*>(two);
        turn(channels[2 * pair], channels[2 * pair + 1], angle.x, angle.y);
        turn(channels[2 * pair + 2], channels[2 * pair + 3], angle.z, angle.w);
      }
    } else {
#pragma unroll
      for (int pair = 0; pair < kPairs; pair += 2) {
        const float4 angle = *reinterpret_cast<const float4*>(angles + frequency + pair);
        turn(channels[pair], channels[kPairs + pair], angle.x, angle.y);
        turn(channels[pair + 1], channels[kPairs + pair + 1], angle.z, angle.w);
      }
    }
    address[0] = gpu::pack_vector<kType>(channels);
    address[params.frequencies / kPairs] = gpu::pack_vector<kType>(channels + kPairs);
  }
};

// One pair, for any alignment and channel stride.
template <DType kType>
struct ScalarPiece {
  static constexpr int kPairs = 1;

  Stored<kType>* address;
  int64_t to_y;
  float x;
  float y;
  int frequency;

  __device__ void load(const ApplyParams& params, Stored<kType>* head, int64_t stride, int piece) {
    frequency = piece;
    address = head + stride * (params.adjacent ? 2 * piece : piece);
    to_y = stride * (params.adjacent ? 1 : params.frequencies);
    x = load_float(address, kType, 0);
    y = load_float(address, kType, to_y);
  }

  __device__ void rotate(const ApplyParams&, const float2* angles) {
    turn(x, y, angles[frequency].x, angles[frequency].y);
    store_float(address, kType, 0, x);
    store_float(address, kType, to_y, y);
  }
};

// Returns false if one of this thread's frequencies has no table row.
__device__ bool gather_angles(const ApplyParams& params, int batch, int token, float2* angles) {
  for (int frequency = threadIdx.x; frequency < params.frequencies; frequency += blockDim.x) {
    const int64_t row = params.row_of(params.axis_of(frequency), batch, token);
    if (row < 0) return false;
    const int64_t at_cos = row * params.cos.row_stride + frequency * params.cos.column_stride;
    const int64_t at_sin = row * params.sin.row_stride + frequency * params.sin.column_stride;
    // One branch around both loads, so that they fly together.
    const auto read = [&](DType dtype) {
      return float2{load_float(params.cos.data, dtype, at_cos),
                    load_float(params.sin.data, dtype, at_sin)};
    };
    angles[frequency] = params.table_dtype == DType::kFloat32    ? read(DType::kFloat32)
                        : params.table_dtype == DType::kBFloat16 ? read(DType::kBFloat16)
                                                                 : read(DType::kFloat16);
  }
  return true;
}

template <DType kType, class Piece, int kPiecesInFlight>
__global__ void __launch_bounds__(kMaxTokenThreads, kPiecesInFlight == 4 ? 2 : 4)
    rotate_tokens(const __grid_constant__ ApplyParams params, const Divisor pieces_per_head) {
  extern __shared__ float4 all_angles[];
  __shared__ bool warp_is_good[kMaxTokenThreads / gpu::kWarpSize];
  float2* angles = reinterpret_cast<float2*>(all_angles) + threadIdx.y * params.frequencies;

  const unsigned index = blockIdx.x * blockDim.y + threadIdx.y;
  const bool active = index < params.all_tokens;
  const auto [batch, token] = params.tokens.divide(active ? index : 0);
  const int piece_count = active ? (params.q.count + params.k.count) * pieces_per_head.value() : 0;
  auto* q = static_cast<Stored<kType>*>(params.q.data) + params.q.offset(batch, token, 0);
  auto* k = static_cast<Stored<kType>*>(params.k.data) + params.k.offset(batch, token, 0);

  Piece pieces[kPiecesInFlight];
  const auto load_from = [&](int first) {
#pragma unroll
    for (int slot = 0; slot < kPiecesInFlight; ++slot) {
      const int at = first + slot * blockDim.x;
      if (at >= piece_count) break;
      const auto [head, piece] = pieces_per_head.divide(at);
      const bool in_q = head < params.q.count;
      pieces[slot].load(params,
                        in_q ? q + head * params.q.head_stride
                             : k + (head - params.q.count) * params.k.head_stride,
                        in_q ? params.q.channel_stride : params.k.channel_stride, piece);
    }
  };
  load_from(threadIdx.x);

  // A token with a bad position stays untouched, so all of its warps must hear of it.
  const bool good = __all_sync(gpu::kAllLanes, active && gather_angles(params, batch, token, angles));
  const int warps = blockDim.x / gpu::kWarpSize;
  if (threadIdx.x % gpu::kWarpSize == 0) {
    warp_is_good[threadIdx.y * warps + threadIdx.x / gpu::kWarpSize] = good;
  }
  if (!__syncthreads_and(good)) {
    for (int warp = 0; warp < warps; ++warp) {
      if (!warp_is_good[threadIdx.y * warps + warp]) return;
    }
  }

  for (int first = threadIdx.x; first < piece_count;) {
#pragma unroll
    for (int slot = 0; slot < kPiecesInFlight; ++slot) {
      if (first + slot * blockDim.x < piece_count) pieces[slot].rotate(params, angles);
    }
    first += kPiecesInFlight * blockDim.x;
    load_from(first);
  }
}

template <DType kType, class Piece, int kPiecesInFlight = 1>
void launch_rotation(const Context& context, const ApplyParams& params) {
  const int pieces_per_head = params.frequencies / Piece::kPairs;
  const int wanted = ceil_div((params.q.count + params.k.count) * pieces_per_head, kPiecesInFlight);
  const int passes = ceil_div(wanted, kMaxTokenThreads);
  const int token_threads = round_up(ceil_div(wanted, passes), gpu::kWarpSize);
  const int tokens = greater((getenv("TUNE_B") ? atoi(getenv("TUNE_B")) : kBlockThreads) / token_threads, 1);
  gpu::launch(context, rotate_tokens<kType, Piece, kPiecesInFlight>,
              {gpu::grid_size(ceil_div(int64_t{params.all_tokens}, tokens)),
               dim3(token_threads, tokens), tokens * params.frequencies * sizeof(float2)},
              params, Divisor(pieces_per_head));
}

}  // namespace

void run_cuda(const Context& context, const ApplyParams& params) {
  with_float_type(params.dtype, [&](auto type) {
    if (params.vector_aligned) {
      const int tuned = getenv("TUNE_P") ? atoi(getenv("TUNE_P")) : 2;
      if (tuned == 1) launch_rotation<type.value, VectorPiece<type.value>, 1>(context, params);
      if (tuned == 2) launch_rotation<type.value, VectorPiece<type.value>, 2>(context, params);
      if (tuned == 4) launch_rotation<type.value, VectorPiece<type.value>, 4>(context, params);
    } else {
      launch_rotation<type.value, ScalarPiece<type.value>>(context, params);
    }
  });
}

}  // namespace skiptile::rope
