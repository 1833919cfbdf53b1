// The tiles of the Hopper kernel, and how its blocks share a product.
#pragma once

#include <span>

#include "sparse24/linear/linear.h"

namespace skiptile::sparse24 {

// A block's tile: each consumer warpgroup multiplies its bands of 64 rows by all the tokens.
struct TileShape {
  int consumers;
  int consumer_bands;
  int tokens;
  // A persistent block walks many tiles and stores them by TMA. Any other takes one tile, or a
  // part of its K, and can write any output.
  bool persistent = false;

  SKIPTILE_HD constexpr int bands() const { return consumers * consumer_bands; }
  SKIPTILE_HD constexpr int rows() const { return bands() * GpuLayout::kRows; }
};

// With rough times on Hopper: of a block for each chunk, and of a launch. The first has no rival.
struct Tile {
  TileShape shape;
  int chunk_ns = 0;
  int fixed_ns = 0;
};

inline constexpr Tile kHalfTiles[] = {
    {{1, 1, 16}},
    {{1, 1, 32}, 135, 2100},
    {{1, 1, 64}, 140, 2300},
    {{2, 1, 48}, 200, 2500},
    {{2, 1, 64}, 210, 2600},
    {{2, 1, 80}, 220, 3000},
    {{2, 1, 96}, 255, 3300},
    {{2, 1, 112}, 255, 3900},
    {{2, 1, 128}, 255, 4300},
    {{2, 1, 160}, 300, 4800},
    {{2, 1, 192}, 340, 5600},
    {{2, 1, 256}, 465, 5300},
    {{2, 1, 96, true}, 225, 1900},
    {{2, 1, 128, true}, 275, 2300},
    {{2, 1, 160, true}, 315, 2200},
    {{2, 1, 192, true}, 355, 2100},
    {{2, 1, 224, true}, 415, 2000},
    {{2, 1, 256, true}, 460, 1800},
    {{2, 2, 152, true}, 560, 1600},
};

// fp8 keeps two sets of sums, so its tiles are smaller.
inline constexpr Tile kFp8Tiles[] = {
    {{1, 1, 16}},
    {{2, 1, 32}, 240, 2300},
    {{2, 1, 64}, 290, 2600},
    {{2, 1, 128}, 400, 4500},
    {{2, 1, 208, true}, 440, 2500},
};

constexpr std::span<const Tile> tiles_for(DType dtype) {
  if (dtype == DType::kFloat8E4M3) return kFp8Tiles;
  return kHalfTiles;
}

// A cluster either splits one tile's K, or is a team of two persistent blocks whose tiles have the
// same tokens, which they load once.
struct Schedule {
  static constexpr int kMaxSplits = 8;

  int team_blocks = 1;
  int splits = 1;
  int team_rows = 0;  // how many teams cover the output
  int team_tokens = 0;
  int sweep_rows = 0;      // teams that run at once cover a near-square, whose operands fit in L2
  int chunks_per_sum = 0;  // for fp8: how often a sum moves to its fp32 total
  int stages = 0;

  SKIPTILE_HD int cluster_blocks() const { return team_blocks * splits; }
  SKIPTILE_HD int jobs() const { return team_rows * team_tokens; }
};

struct Plan {
  size_t tile = 0;  // in tiles_for()
  Schedule schedule;
  int64_t blocks = 0;
  bool leaves_room = false;  // for a second block on a multiprocessor, such as the next kernel's
};

Plan plan_linear(const LinearParams& params, int multiprocessors);

struct TileOrigin {
  int band;
  int token;
};

// A block's place in its cluster.
struct Seat {
  int member;  // of its team
  int split;

  SKIPTILE_HD Seat(const Schedule& schedule, int rank)
      : member(rank % schedule.team_blocks), split(rank / schedule.team_blocks) {}

  SKIPTILE_HD TileOrigin origin(const Schedule& schedule, TileShape tile, int job) const {
    const int sweep_jobs = schedule.sweep_rows * schedule.team_tokens;
    const int first_row = job / sweep_jobs * schedule.sweep_rows;
    const int rows = lesser(schedule.sweep_rows, schedule.team_rows - first_row);
    const int inside = job % sweep_jobs;
    return {((first_row + inside % rows) * schedule.team_blocks + member) * tile.bands(),
            inside / rows * tile.tokens};
  }

  // The end of this block's chunks is the next split's first.
  SKIPTILE_HD int first_chunk(const Schedule& schedule, int chunks, int later = 0) const {
    return (split + later) * chunks / schedule.splits;
  }
};

}  // namespace skiptile::sparse24
