// How a call is cut into jobs: which heads share a tile, and which work is split along its keys.
#pragma once

#include "attention/plan/masks.h"

namespace skiptile::attention {

// What planning knows of a kernel.
struct KernelShape {
  int rows;
  int keys;
  int resident;             // blocks that run at once
  float tile_cycles;        // for one tile of keys
  float job_cycles = 2000;  // for a job's first product and its stores
};

// The first `whole` jobs are works. Each later work is `splits` jobs, which fills the last wave.
struct Schedule {
  TileSize tile;
  int works = 0;
  int whole = 0;
  int splits = 1;
  int partial_rows = 0;  // that a split leaves
  bool uneven = false;   // blocks should draw jobs from a counter, not take every n-th
  float cycles = 0;      // an estimate, to choose between kernels

  SKIPTILE_HD int partials() const { return (works - whole) * splits; }
  SKIPTILE_HD int jobs() const { return whole + partials(); }

  // The rows' sums in fp32, and then a LogSum for each row.
  size_t partial_bytes(int value_dim) const {
    return size_t{1} * partials() * partial_rows * (value_dim * sizeof(float) + sizeof(LogSum));
  }
};

// What a kernel reads k and v as.
enum class KeyFormat { kOwn, kQuantised, kFloat8 };

// What the caller allows.
struct ScheduleLimits {
  size_t partial_bytes = SIZE_MAX;
  int page_size = 0;
  bool scales_logits = false;
  KeyFormat format = KeyFormat::kOwn;
};

// About the cost of a tile on one of an H100's multiprocessors, with its tensor cores always busy.
inline float tensor_cycles(int rows, int keys, int channels) {
  return static_cast<float>(rows * keys * channels) / 2048;
}

Schedule make_schedule(const Shape& shape, const Mask& mask, const KernelShape& kernel,
                       const ScheduleLimits& limits);

// The CPU's, which does not depend on the number of threads, so that the results do not.
Schedule cpu_schedule(const Shape& shape, const Mask& mask, ScheduleLimits limits);

inline constexpr int kCpuTileRows = 192;
inline constexpr int kCpuTileKeys = 64;

}  // namespace skiptile::attention
