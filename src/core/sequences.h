// The sequences of a packed batch, as kernels look them up.
#pragma once

#include "core/checker.h"
#include "core/elements.h"

namespace skiptile {

inline constexpr int64_t kMaxPackedTokens = 1 << 30;

// Without cu_seqlens_q there is one sequence. Without cu_seqlens_k each of several sequences has as
// many keys as queries.
struct PackedBatch {
  std::optional<Tensor> cu_seqlens_q = {};
  std::optional<Tensor> cu_seqlens_k = {};
  std::optional<int64_t> max_seqlen_q = {};
  std::optional<int64_t> max_seqlen_k = {};
};

// Whether a sequence may have more queries than keys.
enum class ExtraQueries { kRefused, kAllowed };

// A sequence with bad offsets has no queries and no keys.
struct Sequence {
  int q_begin = 0;
  int q_length = 0;
  int64_t k_begin = 0;
  int k_length = 0;

  SKIPTILE_HD bool holds(int row) const { return row >= q_begin && row - q_begin < q_length; }
  SKIPTILE_HD int position(int row) const { return k_length - q_length + (row - q_begin); }
};

class SequenceTable {
 public:
  SequenceTable() = default;
  // Checks the arguments, and on the CPU the offsets too. `total_k` is absent where no tensor holds
  // the keys.
  SequenceTable(const Checker& check, const PackedBatch& sequences, int64_t total_q,
                std::optional<int64_t> total_k, ExtraQueries extra = ExtraQueries::kRefused);

  // For a call that has keys but no queries; the queries' arguments serve as defaults alone.
  static SequenceTable of_keys(const Checker& check, const PackedBatch& sequences, int64_t total_k);

  SKIPTILE_HD int count() const { return count_; }
  SKIPTILE_HD int longest_q() const { return q_.longest; }
  SKIPTILE_HD int longest_k() const { return k_.longest; }

  SKIPTILE_HD Sequence operator[](int index) const {
    const Span q = q_.span(index);
    const Span k = k_.span(index);
    if (!q_.fits(q) || !k_.fits(k) || has_too_many_queries(q, k)) return {};
    return {static_cast<int>(q.begin), static_cast<int>(q.length()), k.begin,
            static_cast<int>(k.length())};
  }

  // Where a sequence's queries begin, whether or not its offsets are good.
  SKIPTILE_HD int first_row(int index) const {
    return static_cast<int>(clamped<int64_t>(q_.span(index).begin, 0, q_.total));
  }

  // The only sequence that can hold a row of q.
  SKIPTILE_HD Sequence around(int row) const {
    if (count_ == 0) return {};
    int low = 0;
    for (int high = count_; high - low > 1;) {
      const int middle = (low + high) / 2;
      (q_.offsets(middle) <= row ? low : high) = middle;
    }
    return (*this)[low];
  }

  // Reports the bad ones among sequences first, first + step, and so on.
  SKIPTILE_HD void report_faults(int first, int step) const {
    for (int index = first; index < count_; index += step) {
      q_.report_faults(index);
      k_.report_faults(index);
      const Span q = q_.span(index);
      const Span k = k_.span(index);
      if (has_too_many_queries(q, k)) more_queries_than_keys_.report(index, q.length(), k.length());
    }
  }

 private:
  struct Span {
    int64_t begin;
    int64_t end;

    // Unsigned, so that wild offsets wrap and do not overflow.
    SKIPTILE_HD int64_t length() const {
      return static_cast<int64_t>(static_cast<uint64_t>(end) - static_cast<uint64_t>(begin));
    }
  };

  struct Side {
    IndexView offsets;
    int64_t total = 0;
    int longest = 0;
    FaultSite bad_offsets;
    FaultSite too_long;

    SKIPTILE_HD Span span(int index) const {
      return offsets.present() ? Span{offsets(index), offsets(index + 1)} : Span{0, total};
    }
    SKIPTILE_HD bool in_order(Span span) const {
      return 0 <= span.begin && span.begin <= span.end && span.end <= total;
    }
    SKIPTILE_HD bool fits(Span span) const { return in_order(span) && span.length() <= longest; }
    SKIPTILE_HD void report_faults(int index) const {
      const Span found = span(index);
      if (!in_order(found)) {
        bad_offsets.report(found.begin, found.end, index, total);
      } else if (found.length() > longest) {
        too_long.report(index, found.length(), longest);
      }
    }
  };

  SKIPTILE_HD bool has_too_many_queries(Span q, Span k) const {
    return extra_queries_ == ExtraQueries::kRefused && q.length() > k.length();
  }

  Side q_;
  Side k_;
  int count_ = 0;
  ExtraQueries extra_queries_ = ExtraQueries::kRefused;
  FaultSite more_queries_than_keys_;
};

}  // namespace skiptile
