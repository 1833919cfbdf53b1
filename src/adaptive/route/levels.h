// Turns the errors of sampled queries at many densities into the least density that is enough.
#pragma once

#include <cmath>

#include "adaptive/geometry.h"

namespace skiptile::adaptive {

inline constexpr int kLevels = 24;

struct Level {
  Rank threshold;
  double density;
};

// `greatest` is the density past which exact attention is as fast.
SKIPTILE_HD double level_density(int level, double greatest) {
  constexpr double kLeast = 0.005;
  return kLeast * pow(greatest / kLeast, level / (kLevels - 1.0));
}

// Where the summaries keep less of a probe's weight, what is left is lost in rounding.
inline constexpr float kLeastKeptWeight = 1e-4F;

// Over probes, at one level.
struct ErrorSums {
  double norms;  // squared, like the errors
  double errors;
  double squared_errors;

  SKIPTILE_HD static ErrorSums of(double norm, double error) {
    return {norm, error, error * error};
  }
  SKIPTILE_HD void operator+=(const ErrorSums& other) {
    norms += other.norms;
    errors += other.errors;
    squared_errors += other.squared_errors;
  }
  SKIPTILE_HD double relative(double standard_errors = 0) const {
    return errors == 0 ? 0 : sqrt((errors + standard_errors * sqrt(squared_errors)) / norms);
  }
};

// What the chunks of a batch entry add up to, for the report.
struct Totals {
  double computed_pairs;
  double visible_pairs;
  ErrorSums errors;
  double squared_rounding;  // to 8 bits, where `errors` leave it out; times the visible pairs

  SKIPTILE_HD void add_rounding(double error, double pairs) {
    squared_rounding += error * error * pairs;
  }
  SKIPTILE_HD float error() const {
    const double rounding = squared_rounding == 0 ? 0 : sqrt(squared_rounding / visible_pairs);
    return static_cast<float>(hypot(errors.relative(), rounding));
  }
  SKIPTILE_HD float density() const {
    return static_cast<float>(visible_pairs == 0 ? 1 : computed_pairs / visible_pairs);
  }
};

// About the relative error of rounding the output. No sparse call meets a tolerance below it.
SKIPTILE_HD double rounding_of(DType dtype) {
  return dtype == DType::kBFloat16 ? 0x1p-8 : dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-20;
}

// 1 where no level is enough. `int8_rounding` is 0 in 16 bits.
SKIPTILE_HD double least_density(const Level* levels, const ErrorSums* sums, double tolerance,
                                 DType dtype, double int8_rounding) {
  // A few queries make most of the error, so a sample of them is more often too low than too high.
  constexpr double kAim = 0.95;
  constexpr double kStandardErrors = 0.5;
  const double rounding = greater(rounding_of(dtype), int8_rounding);
  const double allowed = kAim * sqrt(tolerance * tolerance - rounding * rounding);
  // From the top, because the error need not fall with every block that is added.
  double enough = 1;
  double its_error = 0;
  for (int level = kLevels - 1; level >= 0; --level) {
    const double error = sums[level].relative(kStandardErrors);
    const double density = levels[level].density;
    if (!(error <= allowed)) {
      if (enough == 1 || !(error <= FLT_MAX)) return enough;
      // Blocks come in the order of their squared errors, so a chord lies above the curve.
      const double part =
          (allowed * allowed - its_error * its_error) / (error * error - its_error * its_error);
      return enough - part * (enough - density);
    }
    enough = density;
    its_error = error;
  }
  return enough;
}

}  // namespace skiptile::adaptive
