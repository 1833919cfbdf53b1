// Writes the output in the order of its memory, and prefetches the rows that it reads.
#include "cpu/row_copier.h"
#include "cpu/threads.h"
#include "video/placement.h"

namespace skiptile::video {
namespace {

constexpr int kPrefetchRows = 12;

// Walks the rows of the output.
class Cursor {
 public:
  Cursor(const PlacementParams& params, int64_t row)
      : params_(params),
        inner_count_(params.heads_adjacent ? params.heads : params.tokens),
        outer_count_(params.heads_adjacent ? params.tokens : params.heads),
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

  std::byte* target(const WordRows& to) const { return to.row(batch_, token(), head()); }

  // Null for a row that is left out.
  const std::byte* source(const WordRows& from) const {
    if (!params_.is_temporal(batch_, head())) {
      return params_.temporal_only ? nullptr : from.row(batch_, token(), head());
    }
    const bool placing = params_.direction == Direction::kPlace;
    return from.row(
        batch_, placing ? params_.order.original(token()) : params_.order.placed(token()), head());
  }

 private:
  int token() const { return params_.heads_adjacent ? outer_ : inner_; }
  int head() const { return params_.heads_adjacent ? inner_ : outer_; }

  const PlacementParams& params_;
  int inner_count_;
  int outer_count_;
  int inner_;
  int outer_;
  int batch_;
};

void move_rows(const PlacementParams& params, const PlacementParams::Move& move, int64_t all_rows,
               int64_t begin, int64_t end) {
  const cpu::RowCopier copier(params.row, move.from, move.to, all_rows * params.row.bytes());
  Cursor reader(params, begin);
  Cursor writer(params, begin);
  const std::byte* sources[kPrefetchRows] = {};
  int slot = 0;
  for (int64_t row = begin; row < end + kPrefetchRows; ++row) {
    if (row >= begin + kPrefetchRows) {
      if (sources[slot] != nullptr) copier.copy(sources[slot], writer.target(move.to));
      writer.advance();
    }
    if (row < end) {
      sources[slot] = reader.source(move.from);
      if (sources[slot] != nullptr) copier.prefetch(sources[slot]);
      reader.advance();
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
