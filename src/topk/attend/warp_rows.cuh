// A warp's 16 (token, head) pairs on their way out.
#pragma once

#include "topk/attend/merge.cuh"

namespace skiptile::topk {

struct Pair {
  int token;
  int head;  // -1 if the row only pads
};

// Calls body(read), where read(column) gives this lane's two elements of the eight from that column
// of a row. The choice stays outside the body's loop, so that its loads go out together.
template <class Body>
__device__ __forceinline__ void with_pair_reader(const Heads& tensor, int64_t row, Body body) {
  const int64_t stride = tensor.channel_stride;
  const uint16_t* own =
      static_cast<const uint16_t*>(tensor.data) + row + engine::first_column() * stride;
  if (tensor.vector_rows) {
    return body([&](int column) { return *reinterpret_cast<const uint32_t*>(own + column); });
  }
  body([&](int column) {
    return own[column * stride] | uint32_t{own[(column + 1) * stride]} << 16;
  });
}

template <DType kType>
__device__ __forceinline__ void blend_pair(AttendParams::Blend blend, uint32_t held, float* own) {
  const float2 before = gpu::unpack_halves<kType>(held);
  own[0] = blend.held * before.x + blend.own * own[0];
  own[1] = blend.held * before.y + blend.own * own[1];
}

template <DType kType, int kCount>
__device__ __forceinline__ void end_softmax(const AttendParams& params,
                                            engine::OnlineSoftmax<kType>& softmax,
                                            float (&sums)[kCount], engine::LogSum (&rows)[2]) {
  softmax.finish(sums, params.log2_scale, rows);
  engine::flag_unless_finite(sums, params.saw_nan);
}

// Ends the softmax, and writes the rows of pair_of(half) to `out` or, if split, for the merge.
template <DType kType, int kCount, class PairOf>
__device__ __forceinline__ void write_rows(const AttendParams& params, const QueryTile& tile,
                                           int split, engine::OnlineSoftmax<kType>& softmax,
                                           float (&sums)[kCount], PairOf pair_of) {
  engine::LogSum rows[2];
  end_softmax(params, softmax, sums, rows);
  const int head_dim = params.shape.head_dim;
  const int splits = params.plan.splits;
  const Heads& out = params.out;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto [token, head] = pair_of(half);
    if (head < 0) continue;
    const auto for_each_column = [&](auto take) {
#pragma unroll
      for (int value = 2 * half; value < kCount; value += 4) {
        const int column = engine::column_step(value);
        if (column < head_dim) take(column + engine::first_column(), sums[value], sums[value + 1]);
      }
    };
    if (splits > 1) {
      const int64_t row =
          (int64_t{tile.first_row + token} * params.shape.heads + head) * splits + split;
      if (engine::first_column() == 0) partial_sums(params)[row] = rows[half];
      for_each_column([&](int column, float low, float high) {
        *reinterpret_cast<float2*>(params.partials + row * head_dim + column) = {low, high};
      });
      continue;
    }
    if (engine::first_column() == 0) {
      params.store_lse(params.query_offset(params.lse, tile, token, head), rows[half].log2());
    }
    const int64_t first = params.query_offset(out, tile, token, head);
    uint16_t* row = static_cast<uint16_t*>(out.data) + first;
    if (params.blends()) {
      const AttendParams::Blend blend = params.blend(tile, token, head);
      uint32_t held[kCount / 4];  // so that the loads go out together
      with_pair_reader(out, first, [&](auto read) {
#pragma unroll
        for (int at = 0; at < kCount / 4; ++at) held[at] = read(lesser(8 * at, head_dim - 8));
      });
#pragma unroll
      for (int at = 0; at < kCount / 4; ++at)
        blend_pair<kType>(blend, held[at], sums + 4 * at + 2 * half);
    }
    for_each_column([&](int column, float low, float high) {
      const uint32_t both = gpu::pack_halves<kType>(low, high);
      if (out.vector_rows) {
        *reinterpret_cast<uint32_t*>(row + column) = both;
      } else {
        row[column * out.channel_stride] = both;
        row[(column + 1) * out.channel_stride] = both >> 16;
      }
    });
  }
}

// Fills `bad_pages`.
void launch_page_check(const Context& context, const AttendParams& params);

// For a plan whose warps work alone.
void launch_lone_warps(const Context& context, const AttendParams& params);

}  // namespace skiptile::topk
