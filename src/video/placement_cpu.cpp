// Reads the input in the order of its memory. Scattered writes are cheaper than scattered reads,
// because a large output is streamed past the cache.
#include <cstdlib>

#include "cpu/row_copier.h"
#include "cpu/threads.h"
#include "video/placement.h"

namespace skiptile::video {
namespace {

constexpr int kPrefetchRows = 12;

// Walks the rows of the input.
class Cursor {
 public:
  Cursor(const PlacementParams& params, const WordRows& from, int64_t row)
      : params_(params),
        heads_adjacent_(std::abs(from.strides[2]) < std::abs(from.strides[1])),
        inner_count_(heads_adjacent_ ? params.heads : params.tokens),
        outer_count_(heads_adjacent_ ? params.tokens : params.heads),
        inner_(static_cast<int>(row % inner_count_)),
        outer_(static_cast<int>(row / inner_count_ % outer_count_)),
        batch_(static_cast<int>(row / inner_count_ / outer_count_)) {}

  void advance() {
    if (++inner_ < inner_count_) return;
    inner_ = 0;
    if (++outer_ < outer_count_) return;
    outer_ = 0;
    ++batch_;
  }

  const std::byte* source(const WordRows& from) const { return from.row(batch_, token(), head()); }

  // Null for a row that is left out.
  std::byte* target(const WordRows& to) const {
    if (!params_.is_temporal(batch_, head())) {
      return params_.temporal_only ? nullptr : to.row(batch_, token(), head());
    }
    const bool placing = params_.direction == Direction::kPlace;
    return to.row(batch_, placing ? params_.order.placed(token()) : params_.order.original(token()),
                  head());
  }

 private:
  int token() const { return heads_adjacent_ ? outer_ : inner_; }
  int head() const { return heads_adjacent_ ? inner_ : outer_; }

  const PlacementParams& params_;
  bool heads_adjacent_;
  int inner_count_;
  int outer_count_;
  int inner_;
  int outer_;
  int batch_;
};

void move_rows(const PlacementParams& params, const PlacementParams::Move& move, int64_t all_rows,
               int64_t begin, int64_t end) {
  const cpu::RowCopier copier(params.row, move.from, move.to, all_rows * params.row.bytes());
  Cursor cursor(params, move.from, begin);
  struct {
    const std::byte* from;
    std::byte* to;
  } pending[kPrefetchRows] = {};
  int slot = 0;
  for (int64_t row = begin; row < end + kPrefetchRows; ++row) {
    auto& [from, to] = pending[slot];
    if (to != nullptr) copier.copy(from, to);
    if (row < end) {
      from = cursor.source(move.from);
      to = cursor.target(move.to);
      if (to != nullptr) copier.prefetch(from);
      cursor.advance();
    }
    slot = slot + 1 == kPrefetchRows ? 0 : slot + 1;
  }
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const PlacementParams& params) {
  const int64_t rows = int64_t{params.batch} * params.tokens * params.heads;
  for (int move = 0; move < params.move_count; ++move) {
    cpu::parallel_for_uneven(rows, params.row.bytes(), [&](int64_t begin, int64_t end) {
      move_rows(params, params.moves[move], rows, begin, end);
    });
  }
}

}  // namespace skiptile::video
