// Gives each token a few features, whose distances are its effect on the logits.
#include "adaptive/steps.cuh"

namespace skiptile::adaptive {
namespace {

constexpr int kAxisThreads = kFeatures * kWarpSize;  // a warp for each axis
constexpr int kLaneChannels = kMaxHeadDim / kWarpSize;
constexpr int kProjectThreads = 128;   // and tokens
constexpr float kLargestFeature = 16;  // typical ones are below 1, and their sums must fit fp16

// A row is padded, so that a warp's reads of one axis spread over the banks.
using Axes = float[kMaxHeadDim][kFeatures + 4];

// The sum of some sides' covariances, or of their second moments about zero.
struct Moment {
  const GpuEntry& entry;
  Interval sides;
  bool centred;

  __device__ float diagonal(int channel) const {
    float sum = 0;
    for (int side = sides.begin; side < sides.end; ++side) {
      const float mean = centred ? 0 : entry.mean(side)[channel];
      sum += entry.covariance(side)[channel * (entry.shape.head_dim + 1)] + mean * mean;
    }
    return sum;
  }

  // A whole warp calls this.
  __device__ float trace() const {
    float sum = 0;
    for (int at = lane_index(); at < entry.shape.head_dim; at += kWarpSize) sum += diagonal(at);
    return sum_lanes(sum);
  }

  // The whole block calls this. Dividing by the trace keeps the products in range. Four threads
  // share the sums of four lines and four axes.
  __device__ void multiply(const Axes& from, float trace, Axes& to) const {
    using Four = gpu::Packet<float, 4>;
    const int channels = entry.shape.head_dim;
    const int first_axis = threadIdx.x % 4 * 4;
    const int quarter = threadIdx.x / 4 % 4;
    __syncthreads();
    for (int line = threadIdx.x / 16 * 4; line < channels; line += kAxisThreads / 4) {
      Four sums[4] = {};
      for (int side = sides.begin; side < sides.end; ++side) {
        const float* mean = entry.mean(side);
        const Four offsets = centred ? Four{} : *reinterpret_cast<const Four*>(mean + line);
#pragma unroll 8
        for (int at = quarter; at < channels; at += 4) {
          const auto moments =
              *reinterpret_cast<const Four*>(entry.covariance(side) + at * channels + line);
          const auto axes = *reinterpret_cast<const Four*>(from[at] + first_axis);
#pragma unroll
          for (int cell = 0; cell < 16; ++cell) {
            sums[cell / 4][cell % 4] +=
                (moments[cell / 4] + offsets[cell / 4] * mean[at]) * axes[cell % 4];
          }
        }
      }
#pragma unroll
      for (int cell = 0; cell < 16; ++cell) {
        const float sum = sum_lanes<4, 16>(sums[cell / 4][cell % 4]);
        if (cell / 4 == quarter) to[line + quarter][first_axis + cell % 4] = __fdividef(sum, trace);
      }
    }
    __syncthreads();
  }

  __device__ void prefetch() const {
    const int count = entry.shape.head_dim * entry.shape.head_dim;
    for (int at = threadIdx.x * 8; at < count; at += kAxisThreads * 8) {
      ptx::prefetch_to_l1(entry.covariance(sides.begin) + at);
    }
  }
};

// One axis, spread over a warp.
struct alignas(16) Column {
  float values[kLaneChannels];

  __device__ static Column of(const Axes& axes, int axis, int channels) {
    Column column;
#pragma unroll
    for (int at = 0; at < kLaneChannels; ++at) {
      column.values[at] = channel(at) < channels ? axes[channel(at)][axis] : 0;
    }
    return column;
  }
  __device__ static int channel(int at) { return at * kWarpSize + lane_index(); }
  __device__ float dot(const Column& other) const {
    float sum = 0;
#pragma unroll
    for (int at = 0; at < kLaneChannels; ++at) sum += values[at] * other.values[at];
    return sum_lanes(sum);
  }
  __device__ void subtract(float factor, const Column& other) {
#pragma unroll
    for (int at = 0; at < kLaneChannels; ++at) values[at] -= factor * other.values[at];
  }
  __device__ void scale(float factor) {
#pragma unroll
    for (float& value : values) value *= factor;
  }
  __device__ void store(Axes& axes, int axis) const {
#pragma unroll
    for (int at = 0; at < kLaneChannels; ++at) axes[channel(at)][axis] = values[at];
  }
};

// Gram-Schmidt in the metric, where `axes` is the metric times `directions`. Only `axes` changes.
__device__ void orthonormalise(int channels, const Axes& directions, Axes& axes) {
  __shared__ Column finished[2][2][kWarpSize];  // two copies save a barrier
  const int own = threadIdx.x / kWarpSize;
  Column direction = Column::of(directions, own, channels);
  Column axis = Column::of(axes, own, channels);
  const float before = direction.dot(axis);
  for (int earlier = 0; earlier < kFeatures; ++earlier) {
    Column& earlier_direction = finished[earlier % 2][0][lane_index()];
    Column& earlier_axis = finished[earlier % 2][1][lane_index()];
    if (own == earlier) {
      // The tokens may span fewer dimensions than there are axes.
      const float left = direction.dot(axis);
      const float factor = left > 1e-11F * fabsf(before) ? rsqrtf(left) : 0;
      direction.scale(factor);
      axis.scale(factor);
      earlier_direction = direction;
      earlier_axis = axis;
    }
    __syncthreads();
    if (own <= earlier) continue;
    const float shared = direction.dot(earlier_axis);
    direction.subtract(shared, earlier_direction);
    axis.subtract(shared, earlier_axis);
  }
  axis.store(axes, own);
}

// The main axes of a side's tokens in the metric, by subspace iteration. The features' variances
// add up to 1.
__global__ void __launch_bounds__(kAxisThreads, 1)
    find_axes(const __grid_constant__ GpuEntry entry) {
  __shared__ alignas(16) Axes axes;
  __shared__ alignas(16) Axes directions;
  __shared__ float variances[kFeatures];
  if (entry.key_count() == 0) return;
  const Shape& shape = entry.shape;
  const int channels = shape.head_dim;
  const int index = blockIdx.x;
  const Side side(entry, index);
  const Moment tokens{entry, {index, index + 1}, true};
  // A key's effect is measured by the queries of its group. A query's is measured by the keys about
  // their mean, which a softmax ignores.
  const int keys = shape.heads + shape.kv_head(side.head());
  const Moment metric{entry,
                      side.is_queries() ? Interval{keys, keys + 1}
                                        : Pieces{shape.heads, shape.group()}[side.head()],
                      side.is_queries()};
  tokens.prefetch();
  metric.prefetch();
  const float token_trace = tokens.trace();
  const float metric_trace = metric.trace();
  const int own = threadIdx.x / kWarpSize;
  for (int at = lane_index(); at < channels; at += kWarpSize) {
    axes[at][own] = scrambled(at, own) * 0x1p-31F - 1;
  }
  for (int iteration = 0;; ++iteration) {
    tokens.multiply(axes, token_trace, directions);
    if (iteration == kAxisIterations) break;
    metric.multiply(directions, metric_trace, axes);
    orthonormalise(channels, directions, axes);
  }

  const Column axis = Column::of(axes, own, channels);
  const float variance = axis.dot(Column::of(directions, own, channels));
  if (lane_index() == 0) variances[own] = variance;
  __syncthreads();
  Projection& projection = entry.projections[index];
  float offset = 0;
#pragma unroll
  for (int at = 0; at < kLaneChannels; ++at) {
    const int channel = Column::channel(at);
    store_float(projection.axes[own], entry.dtype, channel, axis.values[at]);
    if (channel >= channels) continue;
    offset += load_float(projection.axes[own], entry.dtype, channel) * entry.mean(index)[channel];
  }
  offset = sum_lanes(offset);
  const float total = sum_lanes(lane_index() < kFeatures ? variances[lane_index()] : 0);
  if (lane_index() == 0) projection.offsets[own] = offset;
  if (threadIdx.x == 0) projection.factor = rsqrtf(total) * rsqrtf(token_trace);
  if (!side.is_queries() && threadIdx.x < channels) {
    const float scale = entry.log2_scale * attention::kLn2;
    projection.metric[threadIdx.x] = metric.diagonal(threadIdx.x) * scale * scale / shape.group();
  }
}

// A product may run over its channels in any order, so a thread's 16 bytes of a row are its share
// of two mma operands as they are.
template <DType kType>
__global__ void __launch_bounds__(kProjectThreads, 4)
    project(const __grid_constant__ GpuEntry entry) {
  // Heads run fastest, as they usually do in memory.
  const int index = blockIdx.x % entry.sorted_sides();
  const Side side(entry, index);
  const int count = side.count();
  const int first =
      blockIdx.x / entry.sorted_sides() * kProjectThreads + threadIdx.x - lane_index();
  if (first >= count) return;
  const auto row_at = [&](int eighth) { return first + 8 * eighth + lane_index() / 4; };
  int tokens[4];
#pragma unroll
  for (int at = 0; at < 4; ++at) tokens[at] = side.token(lesser(row_at(at), count - 1));
  const Projection& projection = entry.projections[index];
  const int chunks = entry.shape.head_dim / 8;
  float sums[2][2][4] = {};  // by 16 tokens and by 8 axes
  for (int first_chunk = 0; first_chunk < chunks; first_chunk += 8) {
    uint4 rows[2][4] = {};
    const auto chunk_at = [&](int step) { return first_chunk + 4 * step + lane_index() % 4; };
    side.with_reader([&](auto read) {
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        if (chunk_at(at % 2) < chunks)
          rows[at % 2][at / 2] = read(tokens[at / 2], chunk_at(at % 2));
      }
    });
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int axes = 0; axes < 2; ++axes) {
        const auto* axis = projection.axes[8 * axes + lane_index() / 4];
        const uint4 words = __ldg(reinterpret_cast<const uint4*>(axis) + chunk_at(step));
        const uint32_t b[] = {words.x, words.y, words.z, words.w};
#pragma unroll
        for (int stack = 0; stack < 2; ++stack) {
          const uint4 upper = rows[step][2 * stack];
          const uint4 lower = rows[step][2 * stack + 1];
          const uint32_t a[] = {upper.x, lower.x, upper.y, lower.y,
                                upper.z, lower.z, upper.w, lower.w};
          ptx::mma<kType>(sums[stack][axes], a, b);
          ptx::mma<kType>(sums[stack][axes], a + 4, b + 2);
        }
      }
    }
  }
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    const auto feature = [&](int axes, int column) {
      const float offset = projection.offsets[8 * axes + attention::first_column() + column];
      const float value = (sums[at / 2][axes][at % 2 * 2 + column] - offset) * projection.factor;
      return clamped(finite_or_zero(value), -kLargestFeature, kLargestFeature);
    };
    if (row_at(at) >= count) continue;
    auto* features =
        reinterpret_cast<uint2*>(entry.features + entry.first_token(index) + row_at(at));
    features[lane_index() % 4] = {gpu::pack_halves<DType::kFloat16>(feature(0, 0), feature(0, 1)),
                                  gpu::pack_halves<DType::kFloat16>(feature(1, 0), feature(1, 1))};
  }
}

}  // namespace

void find_features(const Context& context, const GpuEntry& entry) {
  const int64_t sides = entry.sorted_sides();
  gpu::launch(context, find_axes, {gpu::grid_size(sides), kAxisThreads}, entry);
  const int pieces = ceil_div(greater(entry.shape.queries, entry.shape.keys), kProjectThreads);
  with_half_type(entry.dtype, [&](auto type) {
    gpu::launch(context, project<type.value>, {gpu::grid_size(sides * pieces), kProjectThreads},
                entry);
  });
}

}  // namespace skiptile::adaptive
