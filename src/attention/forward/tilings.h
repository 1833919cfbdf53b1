// The Hopper kernel's tile sizes, and the choice between them.
#pragma once

#include <optional>
#include <span>

#include "attention/plan/schedule.h"

namespace skiptile::attention {

struct HopperTiling {
  // Most cost registers, which no tiling has for all of them.
  enum Feature {
    kNone = 0,
    kQInRegisters = 1,
    kScales = 2,      // soft caps and floating masks
    kChainsJobs = 4,  // a job's first tile shares a turn with the last tile of the job before
    kTakesTurns =
        8,        // in 8 bits: a warpgroup issues both products at once, as it always does in 16
    kAlone = 16,  // one block takes all shared memory, where two would share it
  };

  int head_dim;  // the most that it takes; TMA fills a smaller head with zeros
  int value_dim;
  int consumers;  // warpgroups, with 64 rows each
  int keys;
  int k_stages;
  int v_stages;
  int q_buffers;
  int features;
  float efficiency;  // beside the others of its head size

  constexpr bool has(Feature feature) const { return (features & feature) != 0; }
  constexpr int rows() const { return 64 * consumers; }
  constexpr int blocks_per_multiprocessor() const {
    return consumers == 1 && head_dim <= 128 && !has(kAlone) ? 2 : 1;
  }
};

namespace tilings {
using enum HopperTiling::Feature;

// Each is as large as the registers and shared memory allow. One warpgroup serves decode and blocks
// of 64, and 128 x 128 serves blocks of 128 and short sequences.
// clang-format off
inline constexpr HopperTiling kHopperTilings[] = {
    { 64,  64, 3, 128, 4, 4, 2, kNone,                   0.72F},
    { 64,  64, 2, 128, 4, 4, 2, kQInRegisters | kScales, 0.62F},
    { 64,  64, 1,  64, 4, 4, 2, kQInRegisters | kScales, 0.50F},
    { 80,  80, 3,  96, 3, 2, 2, kChainsJobs,             0.80F},
    { 96,  96, 3,  96, 3, 2, 2, kChainsJobs,             0.88F},
    {128, 128, 3,  64, 4, 4, 2, kNone,                   0.95F},
    {128, 128, 3,  64, 4, 4, 2, kChainsJobs,             0.93F},
    {128, 128, 2, 128, 3, 2, 2, kQInRegisters,           0.88F},
    {128, 128, 2, 128, 3, 2, 2, kScales,                 0.87F},
    {128, 128, 1,  64, 3, 2, 2, kQInRegisters | kScales, 0.65F},
    {192, 128, 2,  96, 2, 2, 2, kScales,                 0.90F},
    {192, 192, 2,  96, 2, 2, 1, kScales,                 0.90F},
    {256, 256, 2,  80, 2, 2, 1, kNone,                   0.95F},
    {256, 256, 2,  64, 3, 2, 1, kScales,                 0.92F},
    {256, 256, 1,  64, 3, 3, 1, kScales,                 0.55F},
};

// Efficiencies are beside the rate of 16 bits.
inline constexpr HopperTiling kQuantisedTilings[] = {
    { 64,  64, 3, 128, 4, 4, 2, kNone,                   1.30F},
    { 64,  64, 2, 128, 4, 4, 2, kTakesTurns | kScales,   1.15F},
    { 64,  64, 1,  64, 4, 4, 2, kScales,                 0.75F},
    {128, 128, 3, 128, 3, 3, 2, kNone,                   1.65F},
    {128, 128, 2, 128, 4, 4, 2, kTakesTurns,             1.55F},
    {128, 128, 2, 128, 4, 4, 2, kScales,                 1.40F},
    {128, 128, 1,  64, 3, 3, 2, kScales,                 1.00F},
    {256, 256, 2,  64, 3, 3, 1, kScales,                 1.30F},
};

// One more warpgroup widens the pages. While it holds a stage, the others are in flight.
inline constexpr HopperTiling kFloat8Tilings[] = {
    { 64,  64, 2, 128, 5, 5, 2, kNone,                   0.60F},
    {128, 128, 2,  64, 5, 5, 2, kScales,                 0.70F},
    {128, 128, 1,  64, 6, 6, 2, kAlone,                  0.50F},
    {256, 256, 1,  64, 3, 3, 1, kScales,                 0.50F},
};
// clang-format on
}  // namespace tilings

using tilings::kFloat8Tilings;
using tilings::kHopperTilings;
using tilings::kQuantisedTilings;

constexpr std::span<const HopperTiling> tilings_for(KeyFormat format) {
  if (format == KeyFormat::kQuantised) return kQuantisedTilings;
  if (format == KeyFormat::kFloat8) return kFloat8Tilings;
  return kHopperTilings;
}

struct HopperChoice {
  int tiling;  // in tilings_for()
  Schedule schedule;
};

// The one that should be fastest. None for pages too small to be worth a copy each.
std::optional<HopperChoice> choose_hopper_tiling(const Shape& shape, const Mask& mask,
                                                 int multiprocessors, const ScheduleLimits& limits);

}  // namespace skiptile::attention
