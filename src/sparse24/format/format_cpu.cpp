// Works on strips of a row that hold one group for each lane of a vector.
#include "cpu/convert.h"
#include "cpu/threads.h"
#include "sparse24/format/format.h"

namespace skiptile::sparse24 {
namespace {

using Operation = FormatParams::Operation;

template <class Bits>
class Strip {
 public:
  static constexpr int kGroups = greater(cpu::kLanesOf<Bits>, 8);  // whole words of meta
  static constexpr int kColumns = 4 * kGroups;
  using V = cpu::Vector<Bits, kGroups>;

  SKIPTILE_HD Strip(int batch, int row, int first_group, int all_groups)
      : batch_(batch),
        row_(row),
        first_group_(first_group),
        groups_(lesser(kGroups, all_groups - first_group)) {}

  SKIPTILE_HD Group<V> load_dense(const Matrix& matrix) const {
    V vectors[4];
    read<4>(matrix, vectors);
    return split(vectors);
  }

  SKIPTILE_HD void store_dense(const Matrix& matrix, const Group<V>& group) const {
    const auto [even_low, even_high] = cpu::interleave(group.column[0], group.column[2]);
    const auto [odd_low, odd_high] = cpu::interleave(group.column[1], group.column[3]);
    const auto [first, second] = cpu::interleave(even_low, odd_low);
    const auto [third, fourth] = cpu::interleave(even_high, odd_high);
    const V vectors[] = {first, second, third, fourth};
    write<4>(matrix, vectors);
  }

  SKIPTILE_HD cpu::Two<V> load_values(const Matrix& matrix) const {
    V vectors[2];
    read<2>(matrix, vectors);
    return cpu::deinterleave(vectors[0], vectors[1]);
  }

  SKIPTILE_HD void store_values(const Matrix& matrix, V low, V high) const {
    const auto [first, second] = cpu::interleave(low, high);
    const V vectors[] = {first, second};
    write<2>(matrix, vectors);
  }

  SKIPTILE_HD V load_nibbles(const Matrix& meta) const {
    cpu::Vector<uint32_t, kGroups / 8> words{};
    for (int word = 0; word < kGroups / 8; ++word) {
      if (8 * word < groups_)
        words[word] = *meta.at<uint32_t>(batch_, row_, first_group_ / 8 + word);
    }
    const auto bytes = __builtin_convertvector(bits_as<MetaBytes>(words), NibblePairs);
    return bits_as<V>((bytes & 15) | (bytes >> 4) << (8 * sizeof(Bits)));
  }

  SKIPTILE_HD void store_nibbles(const Matrix& meta, V nibbles) const {
    const auto pairs = bits_as<NibblePairs>(nibbles);
    const auto bytes = __builtin_convertvector(pairs | pairs >> (8 * sizeof(Bits) - 4), MetaBytes);
    const auto words = bits_as<cpu::Vector<uint32_t, kGroups / 8>>(bytes);
    for (int word = 0; word < kGroups / 8 && 8 * word < groups_; ++word) {
      *meta.at<uint32_t>(batch_, row_, first_group_ / 8 + word) = words[word];
    }
  }

  // All ones in the columns that the scores keep.
  Group<V> keep_by_scores(const Matrix& scores) const {
    constexpr int kPartGroups = cpu::kLanes;
    using Part = cpu::Vector<Bits, kPartGroups>;
    float widened[kColumns] = {};
    cpu::read_floats(scores.data, scores.dtype,
                     scores.offset(batch_, row_, 4 * int64_t{first_group_}), scores.column_stride,
                     4 * int64_t{groups_}, widened);
    Part kept[4][kGroups / kPartGroups];
    for (int64_t part = 0; part < kGroups / kPartGroups; ++part) {
      cpu::Words vectors[4];
      memcpy(vectors, widened + 4 * part * kPartGroups, sizeof(vectors));
      Group<cpu::Words> ranks = split(vectors);
      for (cpu::Words& rank : ranks.column) rank = score_rank(rank);
      const cpu::Words ones = ~cpu::Words{};
      const auto top = keep_top_two(Group<cpu::Words>{{ones, ones, ones, ones}}, ranks);
      for (int column = 0; column < 4; ++column) {
        kept[column][part] = __builtin_convertvector(top.column[column], Part);
      }
    }
    return bits_as<Group<V>>(kept);
  }

 private:
  using TwoBits = std::conditional_t<sizeof(Bits) == 1, uint16_t,
                                     std::conditional_t<sizeof(Bits) == 2, uint32_t, uint64_t>>;
  using NibblePairs = cpu::Vector<TwoBits, kGroups / 2>;
  using MetaBytes = cpu::Vector<uint8_t, kGroups / 2>;

  template <class W>
  SKIPTILE_HD static Group<W> split(const W (&vectors)[4]) {
    const auto [even_low, odd_low] = cpu::deinterleave(vectors[0], vectors[1]);
    const auto [even_high, odd_high] = cpu::deinterleave(vectors[2], vectors[3]);
    const auto [a, c] = cpu::deinterleave(even_low, even_high);
    const auto [b, d] = cpu::deinterleave(odd_low, odd_high);
    return {{a, b, c, d}};
  }

  // Groups past the row's end read as zeros, which compress to the unused nibble.
  template <int kPerGroup>
  SKIPTILE_HD void read(const Matrix& matrix, V (&vectors)[kPerGroup]) const {
    const Bits* source = matrix.at<Bits>(batch_, row_, int64_t{kPerGroup} * first_group_);
    Bits gathered[kPerGroup * kGroups];
    if (groups_ < kGroups || matrix.column_stride != 1) {
      for (int at = 0; at < kPerGroup * kGroups; ++at) {
        gathered[at] = at < kPerGroup * groups_ ? source[at * matrix.column_stride] : 0;
      }
      source = gathered;
    }
    for (int64_t at = 0; at < kPerGroup; ++at) vectors[at] = cpu::load<V>(source + at * kGroups);
  }

  template <int kPerGroup>
  SKIPTILE_HD void write(const Matrix& matrix, const V (&vectors)[kPerGroup]) const {
    Bits* target = matrix.at<Bits>(batch_, row_, int64_t{kPerGroup} * first_group_);
    const bool whole = groups_ == kGroups && matrix.column_stride == 1;
    Bits staged[kPerGroup * kGroups];
    for (int64_t at = 0; at < kPerGroup; ++at) {
      cpu::store((whole ? target : staged) + at * kGroups, vectors[at]);
    }
    for (int at = 0; !whole && at < kPerGroup * groups_; ++at) {
      target[at * matrix.column_stride] = staged[at];
    }
  }

  int batch_;
  int row_;
  int first_group_;
  int groups_;
};

// Calls body(params, strip) for the strips of rows [begin, end), on a copy of the parameters that
// the body's stores cannot alias.
template <class Bits, class Body>
void visit_rows(const FormatParams& shared, int64_t begin, int64_t end, const Body& body) {
  const FormatParams params = shared;
  const Extent extent = params.extent;
  for (int64_t index = begin; index < end; ++index) {
    const int batch = static_cast<int>(index / extent.rows);
    const int row = static_cast<int>(index % extent.rows);
    for (int group = 0; group < extent.groups(); group += Strip<Bits>::kGroups) {
      body(params, Strip<Bits>(batch, row, group, extent.groups()),
           index * extent.groups() + group);
    }
  }
}

template <class Bits, class Body>
void for_each_strip(const FormatParams& params, const Body& body) {
  cpu::parallel_for(
      params.extent.all_rows(), params.extent.columns * sizeof(Bits),
      [&](int64_t begin, int64_t end) { visit_rows<Bits>(params, begin, end, body); });
}

// A pass of its own, so that nothing is written when the weight is refused.
template <class Bits>
void check_sparsity(const FormatParams& shared) {
  const int64_t none = shared.extent.all_rows() * shared.extent.groups();
  const auto find_first = [&](int64_t begin, int64_t end) {
    int64_t found = none;
    visit_rows<Bits>(
        shared, begin, end, [&](auto& params, const Strip<Bits>& strip, int64_t first) {
          const auto bad = is_too_dense<Bits>(strip.load_dense(params.weight), params.encoding);
          if (!cpu::any(bad)) return;
          for (int lane = 0; lane < Strip<Bits>::kGroups; ++lane) {
            if (bad[lane]) found = lesser(found, first + lane);
          }
        });
    return found;
  };
  const int64_t first = cpu::parallel_min(shared.extent.all_rows(),
                                          shared.extent.columns * sizeof(Bits), none, find_first);
  if (first != none) shared.report_too_dense(first);
}

template <class Bits>
void prune(const FormatParams& shared) {
  for_each_strip<Bits>(shared, [](const FormatParams& params, const Strip<Bits>& strip, int64_t) {
    auto group = strip.load_dense(params.weight);
    if (params.scores.data != nullptr) {
      const auto kept = strip.keep_by_scores(params.scores);
      for (int column = 0; column < 4; ++column) group.column[column] &= kept.column[column];
    } else {
      auto ranks = group;
      for (auto& rank : ranks.column) rank = magnitude_rank<Bits>(rank, params.encoding);
      group = keep_top_two(group, ranks);
    }
    strip.store_dense(params.out, group);
  });
}

template <class Bits>
void compress(const FormatParams& shared) {
  check_sparsity<Bits>(shared);
  for_each_strip<Bits>(shared, [](const FormatParams& params, const Strip<Bits>& strip, int64_t) {
    const auto kept = compress_group<Bits>(strip.load_dense(params.weight), params.encoding);
    strip.store_values(params.values, kept.low, kept.high);
    strip.store_nibbles(params.meta.words, kept.nibble);
  });
}

template <class Bits>
void decompress(const FormatParams& shared) {
  for_each_strip<Bits>(shared, [](const FormatParams& params, const Strip<Bits>& strip, int64_t) {
    const auto [low, high] = strip.load_values(params.values);
    const Kept<typename Strip<Bits>::V> kept{low, high, strip.load_nibbles(params.meta.words)};
    strip.store_dense(params.out, expand_group(kept));
  });
}

template <class Bits>
void mask(const FormatParams& shared) {
  for_each_strip<Bits>(shared, [](const FormatParams& params, const Strip<Bits>& strip, int64_t) {
    strip.store_dense(params.out, mask_group(strip.load_dense(params.weight),
                                             strip.load_nibbles(params.meta.words)));
  });
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const FormatParams& params) {
  with_bits(params.element_bytes, [&]<class Bits>(Bits) {
    switch (params.operation) {
      case Operation::kPrune:
        return prune<Bits>(params);
      case Operation::kCompress:
        return compress<Bits>(params);
      case Operation::kDecompress:
        return decompress<Bits>(params);
      case Operation::kMask:
        return mask<Bits>(params);
    }
  });
}

}  // namespace skiptile::sparse24
