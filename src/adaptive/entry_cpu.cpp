#include "adaptive/steps_cpu.h"

namespace skiptile::adaptive {

template <>
void run_cpu<cpu::kIsa>(const Entry& entry) {
  if (entry.causal) {
    rank_by_samples(entry);
  } else {
    find_features(entry);
    sort_into_groups(entry);
    place_and_summarise(entry);
    rank_blocks(entry);
  }
  const double density = entry.tolerance > 0 ? density_for_tolerance(entry) : entry.density;
  if (density >= 1) return;
  const Level level = level_for(entry, density);
  attend_tiles(entry, level.threshold);
  *entry.outcome = {level.threshold, level.density,
                    entry.reported_error != nullptr ? measure_error(entry) : ErrorSums{}};
}

}  // namespace skiptile::adaptive
