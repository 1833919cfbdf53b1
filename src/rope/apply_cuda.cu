// A row of threads rotates one token. Each thread starts loading the same channels of a few heads,
// and while those loads fly the row gathers the token's angles into shared memory. So every axis
// layout and table stride runs at the same speed.
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"
#include "rope/rotation.cuh"

namespace skiptile::rope {
namespace {

constexpr int kHeadsInFlight = 2;
constexpr int kTokensAhead = 384;
constexpr int kBlockThreads = 128;
constexpr int kMaxTokenThreads = 256;  // unless one head alone needs more

// A thread's share of a head: a vector from each half of the rotated channels. Both pairings find
// whole pairs in it, so they share their loads and stores.
template <DType kType, bool kAdjacent>
struct VectorPiece {
  using Element = Stored<kType>;
  static constexpr int kPairs = gpu::kPerVector<kType>;

  uint4* address;
  uint4 low;
  uint4 high;

  // The frequency of pair `at % kPairs` of piece `at / kPairs`.
  __device__ static int frequency(int at, int frequencies) {
    if (!kAdjacent) return at;
    const int pair = at % kPairs;
    return at / kPairs * (kPairs / 2) + pair % (kPairs / 2) +
           (pair < kPairs / 2 ? 0 : frequencies / 2);
  }
  // Where that angle is kept, such that neighbouring pieces read neighbouring banks.
  __device__ static int slot(int at, int pieces) {
    return 2 * (at % kPairs / 2 * pieces + at / kPairs) + at % 2;
  }

  __device__ void load(const ApplyParams&, Element* head, int64_t, int piece, int pieces) {
    address = reinterpret_cast<uint4*>(head) + piece;
    low = address[0];
    high = address[pieces];
  }

  __device__ void prefetch(int64_t elements_ahead, int pieces) const {
    const Element* later = reinterpret_cast<Element*>(address) + elements_ahead;
    ptx::prefetch_to_l2(later);
    ptx::prefetch_to_l2(later + pieces * kPairs);
  }

  __device__ void rotate(const float2* angles, int piece, int pieces) {
    float channels[2 * kPairs];
    gpu::unpack_vector<kType>(low, channels);
    gpu::unpack_vector<kType>(high, channels + kPairs);
#pragma unroll
    for (int pair = 0; pair < kPairs; pair += 2) {
      const float4 two = reinterpret_cast<const float4*>(angles)[pair / 2 * pieces + piece];
      const int x = kAdjacent ? 2 * pair : pair;
      const int to_y = kAdjacent ? 1 : kPairs;
      const int to_next = kAdjacent ? 2 : 1;
      turn(channels[x], channels[x + to_y], two.x, two.y);
      turn(channels[x + to_next], channels[x + to_next + to_y], two.z, two.w);
    }
    address[0] = gpu::pack_vector<kType>(channels);
    address[pieces] = gpu::pack_vector<kType>(channels + kPairs);
  }
};

// One pair, for any alignment and channel stride.
template <DType kType>
struct ScalarPiece {
  using Element = Stored<kType>;
  static constexpr int kPairs = 1;

  Element* address;
  int64_t to_y;
  float x;
  float y;

  __device__ static int frequency(int at, int) { return at; }
  __device__ static int slot(int at, int) { return at; }

  __device__ void load(const ApplyParams& params, Element* head, int64_t stride, int piece,
                       int pieces) {
    address = head + stride * (params.adjacent ? 2 * piece : piece);
    to_y = stride * (params.adjacent ? 1 : pieces);
    x = load_float(address, kType, 0);
    y = load_float(address, kType, to_y);
  }

  __device__ void prefetch(int64_t elements_ahead, int) const {
    ptx::prefetch_to_l2(address + elements_ahead);
    ptx::prefetch_to_l2(address + elements_ahead + to_y);
  }

  __device__ void rotate(const float2* angles, int piece, int) {
    turn(x, y, angles[piece].x, angles[piece].y);
    store_float(address, kType, 0, x);
    store_float(address, kType, to_y, y);
  }
};

// Returns false if one of this thread's frequencies has no table row.
template <class Piece>
__device__ bool gather_angles(const ApplyParams& params, int batch, int token, int pieces,
                              float2* angles) {
#pragma unroll 1
  for (unsigned at = threadIdx.x; at < params.frequencies; at += blockDim.x) {
    const int frequency = Piece::frequency(at, params.frequencies);
    const int64_t row = params.row_of(params.axis_of(frequency), batch, token);
    if (row < 0) return false;
    angles[Piece::slot(at, pieces)] = read_angle(params, row, frequency);
  }
  return true;
}

// The grid's x counts tokens, and its y groups of `lanes * kHeadsInFlight` heads.
template <class Piece>
__global__ void __launch_bounds__(greater(kMaxFrequencies / Piece::kPairs, kMaxTokenThreads),
                                  Piece::kPairs == 1 ? 1 : 5)
    rotate_tokens(const __grid_constant__ ApplyParams params, const Divisor pieces,
                  const int lanes) {
  using Element = typename Piece::Element;
  extern __shared__ float4 all_angles[];
  __shared__ bool warp_is_good[kMaxFrequencies / gpu::kWarpSize];
  float2* angles = reinterpret_cast<float2*>(all_angles) + threadIdx.y * params.frequencies;
  const unsigned index = blockIdx.x * blockDim.y + threadIdx.y;
  const bool active = index < params.all_tokens;
  const auto [batch, token] = params.tokens.divide(active ? index : 0);
  prefetch_positions(params, batch, token);

  const auto [lane, piece] = pieces.divide(threadIdx.x);
  const int first_head = blockIdx.y * kHeadsInFlight * lanes + lane;
  const int head_end = active && lane < lanes ? params.q.count + params.k.count : 0;
  Element* q = static_cast<Element*>(params.q.data) + params.q.offset(batch, token, 0);
  Element* k =
      static_cast<Element*>(params.k.data) + params.k.offset(batch, token, -params.q.count);
  Piece held[kHeadsInFlight];
#pragma unroll
  for (int slot = 0; slot < kHeadsInFlight; ++slot) {
    const int head = first_head + slot * lanes;
    const bool in_q = head < params.q.count;
    Element* start = (in_q ? q : k) + head * (in_q ? params.q.head_stride : params.k.head_stride);
    const int64_t stride = in_q ? params.q.channel_stride : params.k.channel_stride;
    if (head < head_end) held[slot].load(params, start, stride, piece, pieces.value());
  }

  // This row waits on its angles with memory idle, so a later token's heads start toward L2 now.
  if (token < params.tokens.value() - kTokensAhead) {
#pragma unroll
    for (int slot = 0; slot < kHeadsInFlight; ++slot) {
      const int head = first_head + slot * lanes;
      const int64_t stride = head < params.q.count ? params.q.token_stride : params.k.token_stride;
      if (head < head_end) held[slot].prefetch(kTokensAhead * stride, pieces.value());
    }
  }

  // A token with a bad position stays untouched, so all of its warps must hear of it.
  const bool good = active && gather_angles<Piece>(params, batch, token, pieces.value(), angles);
  if (!__syncthreads_and(good)) {
    const int warps = blockDim.x / gpu::kWarpSize;
    bool* flags = warp_is_good + threadIdx.y * warps;
    flags[threadIdx.x / gpu::kWarpSize] = __all_sync(gpu::kAllLanes, good);
    __syncthreads();
    for (int warp = 0; warp < warps; ++warp) {
      if (!flags[warp]) return;
    }
  }
#pragma unroll
  for (int slot = 0; slot < kHeadsInFlight; ++slot) {
    if (first_head + slot * lanes < head_end) held[slot].rotate(angles, piece, pieces.value());
  }
}

template <class Piece>
void launch_rotation(const Context& context, const ApplyParams& params) {
  const int pieces = params.frequencies / Piece::kPairs;
  const int all_lanes = ceil_div(params.q.count + params.k.count, kHeadsInFlight);
  const int groups = ceil_div(all_lanes, greater(kMaxTokenThreads / pieces, 1));
  const int lanes = ceil_div(all_lanes, groups);
  const int token_threads = round_up(lanes * pieces, gpu::kWarpSize);
  const int tokens = greater(kBlockThreads / token_threads, 1);
  gpu::launch(context, rotate_tokens<Piece>,
              {dim3(gpu::grid_size(ceil_div(int64_t{params.all_tokens}, tokens)), groups),
               dim3(token_threads, tokens), tokens * params.frequencies * sizeof(float2)},
              params, Divisor(pieces), lanes);
}

}  // namespace

void run_cuda(const Context& context, const ApplyParams& params) {
  with_float_type(params.dtype, [&](auto type) {
    if (!params.vector_aligned) return launch_rotation<ScalarPiece<type.value>>(context, params);
    with_bool(params.adjacent, [&](auto adjacent) {
      launch_rotation<VectorPiece<decltype(type)::value, adjacent.value>>(context, params);
    });
  });
}

}  // namespace skiptile::rope
