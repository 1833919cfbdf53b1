// The order in which a job's pieces enter the ring.
#pragma once

#include "topk/attend/piece_ring.cuh"

namespace skiptile::topk {

// Keys that follow each other in a walk, and who wants them.
struct KeySpan {
  int first_key;
  PieceInfo piece;
};

// A loader's way through the job's split of the keys: by listed blocks, or else by pieces.
template <int kColumns>
class SpanWalk {
 public:
  __device__ __forceinline__ explicit SpanWalk(const Block<kColumns>& block)
      : SpanWalk(block, block.answers(lane_index()) ? block.job.list_counts[lane_index()] : 0) {}

  __device__ int span_keys() const { return span_keys_; }
  __device__ int key_end() const { return last_.end; }
  __device__ bool all_reach(int first_key) const {
    return first_key >= last_.begin && first_key + kPieceKeys <= first_.end;
  }

  // describe(tokens) gives the PieceInfo.
  template <class Describe>
  __device__ __forceinline__ bool next(KeySpan& span, const Describe& describe) {
    if (!(is_listed_ ? merger_.next(index_, tokens_) : ++index_ < index_end_)) return false;
    span = {index_ * span_keys_, describe(tokens_)};
    return true;
  }

 private:
  __device__ __forceinline__ SpanWalk(const Block<kColumns>& block, int count)
      : merger_(block.list(lane_index()), share(block, count).begin, share(block, count).end),
        first_(block.params.reach(gpu::uniform(block.job.tile.first_position))),
        last_(block.params.reach(gpu::uniform(block.job.tile.last_position()))),
        is_listed_(__all_sync(gpu::kAllLanes, block.params.follows_lists(block.job.tile))),
        span_keys_(is_listed_ ? block.params.rules.block.value() : kPieceKeys),
        tokens_(__ballot_sync(gpu::kAllLanes, count > 0)) {
    const int first_piece = first_.begin / kPieceKeys;
    const engine::Interval pieces = share(block, ceil_div(last_.end, kPieceKeys) - first_piece);
    index_ = first_piece + pieces.begin - 1;
    index_end_ = tokens_ == 0 ? 0 : first_piece + pieces.end;
  }

  __device__ __forceinline__ static engine::Interval share(const Block<kColumns>& block,
                                                           int count) {
    const int split = gpu::uniform(block.job.split);
    const int splits = block.params.plan.splits;
    return {count * split / splits, count * (split + 1) / splits};
  }

  ListMerger merger_;
  engine::Interval first_;  // the reach of the first token
  engine::Interval last_;
  bool is_listed_;
  int span_keys_;
  uint32_t tokens_;
  int index_;
  int index_end_;
};

// For each of the job's pieces, calls copy(piece, its first key, the end of the job's keys) when
// the stage at `ring` is free. That must announce the piece and fill the stage. Several loaders
// all make the walk, and take the pieces in turn.
template <int kLoaders, int kColumns, class Describe, class Copy>
__device__ __forceinline__ void feed_ring(const Block<kColumns>& block, int loader,
                                          ptx::RingPosition<>& ring, Describe describe, Copy copy) {
  Header& header = block.header;
  const auto in_turn = [&](auto fill) {
    loader = (loader == 0 ? kLoaders : loader) - 1;
    if (kLoaders == 1 || loader == 0) {
      header.empty[ring.stage].wait(ring.parity ^ 1);
      fill();
    }
    ring.advance(block.loading.stages);
  };
  SpanWalk<kColumns> walk(block);
  KeySpan span{};
  KeySpan following{};
  for (bool has_span = walk.next(span, describe); has_span;) {
    has_span = walk.next(following, describe);
    // A block's last pieces wait in the ring while one warp works through its first. So two blocks
    // take turns, if no token has both and thus a new order of its own.
    const bool takes_turns = kLoaders > 1 && has_span &&
                             ((span.piece.tokens & following.piece.tokens) | span.piece.together |
                              following.piece.together) == 0;
#pragma unroll 1
    for (int step = 0; step < walk.span_keys() / kPieceKeys << takes_turns; ++step) {
      const bool is_second = takes_turns && step % 2 != 0;
      const int key =
          (is_second ? following.first_key : span.first_key) + (step >> takes_turns) * kPieceKeys;
      if (key >= walk.key_end()) continue;
      PieceInfo piece = is_second ? following.piece : span.piece;
      piece.first_key = walk.all_reach(key) ? -1 : key;
      in_turn([&] { copy(piece, key, walk.key_end()); });
    }
    span = following;
    if (takes_turns) has_span = walk.next(span, describe);
  }
  in_turn([&] {
    if (lane_index() == 0) header.pieces[ring.stage] = {};
    header.full[ring.stage].arrive_as_warp();
  });
}

}  // namespace skiptile::topk
