#include "attention/plan/prepare.h"

namespace skiptile::attention {

void prepare_on_host(const EngineCall& call) {
  const SequenceMask& mask = call.mask.sequences;
  if (call.key_marks != nullptr) {
    const int64_t marks = int64_t{mask.count} * key_mark_count(call.shape.keys);
    for (int64_t index = 0; index < marks; ++index) write_key_mark(call, index);
  }
  if (!call.finds_segments) return;
  for (int index = 0; index < mask.count; ++index) {
    mask.segments[index] = find_segment(call, index);
    pages_are_good(call, index, mask.segments[index], 0, 1);
  }
  if (!mask.ragged) return;
  mask.first_tiles[0] = 0;
  for (int index = 0; index < mask.count; ++index) {
    mask.first_tiles[index + 1] = mask.first_tiles[index] + tile_count(call, index);
  }
  for (int token = 0; token < call.shape.queries; ++token) {
    if (is_outside_sequences(call, token)) clear_token(call, token, 0, 1);
  }
}

}  // namespace skiptile::attention
