#include "core/sequences.h"

namespace skiptile {

SequenceTable::SequenceTable(const Checker& check, const PackedBatch& sequences, int64_t total_q,
                             std::optional<int64_t> total_k, ExtraQueries extra)
    : extra_queries_(extra),
      more_queries_than_keys_(check.fault(
          "by cu_seqlens_q and cu_seqlens_k, sequence {} has {} queries but only {} keys")) {
  const auto& [cu_q, cu_k, max_q, max_k] = sequences;
  check.in_range("the number of queries", total_q, 0, kMaxPackedTokens);
  check.in_range("the number of keys", total_k.value_or(0), 0, kMaxPackedTokens);
  check.in_range("max_seqlen_q", max_q.value_or(0), 0, kMaxPackedTokens);
  check.in_range("max_seqlen_k", max_k.value_or(0), 0, kMaxPackedTokens);
  check.require(max_q || !cu_q, "cu_seqlens_q is given, so max_seqlen_q is needed");
  check.require(max_k || !cu_k, "cu_seqlens_k is given, so max_seqlen_k is needed");

  count_ = 1;
  q_.total = total_q;
  q_.longest = static_cast<int>(max_q.value_or(total_q));
  q_.bad_offsets = check.fault(
      "cu_seqlens_q goes from {} to {} at sequence {}, but must not fall and must stay in [0, {}]");
  q_.too_long = check.fault("by cu_seqlens_q, sequence {} has {} queries, but max_seqlen_q is {}");
  k_.bad_offsets = check.fault(
      "cu_seqlens_k goes from {} to {} at sequence {}, but must not fall and must stay in [0, {}]");
  k_.too_long = check.fault("by its cu_seqlens, sequence {} has {} keys, but max_seqlen_k is {}");

  if (!cu_q && !cu_k) {
    k_.total = total_k.value_or(max_k.value_or(total_q));
    k_.longest = static_cast<int>(max_k.value_or(k_.total));
    check.require(total_q <= q_.longest, "there are ", total_q, " queries, but max_seqlen_q is ",
                  q_.longest);
    check.require(k_.total <= k_.longest, "there are ", k_.total, " keys, but max_seqlen_k is ",
                  k_.longest);
    check.require(total_q <= k_.total, "there are ", total_q, " queries, but only ", k_.total,
                  total_k ? " keys in k" : " keys by max_seqlen_k");
    return;
  }

  if (cu_q) {
    check.tensor({"cu_seqlens_q", cu_q}, 1);
    check.dtype({"cu_seqlens_q", cu_q}, kIndexTypes);
    check.in_range("the length of cu_seqlens_q", cu_q->size(0), 1, kMaxPackedTokens);
    count_ = static_cast<int>(cu_q->size(0) - 1);
    q_.offsets = IndexView(*cu_q);
  }
  check.shaped({"cu_seqlens_k", cu_k}, {count_ + 1});
  check.dtype({"cu_seqlens_k", cu_k}, kIndexTypes);
  check.require(cu_k || total_k.value_or(total_q) == total_q, "k has ", total_k.value_or(0),
                " tokens and q has ", total_q, ", so cu_seqlens_k is needed");
  k_.offsets = cu_k ? IndexView(*cu_k) : q_.offsets;
  k_.total = total_k.value_or(INT64_MAX);
  k_.longest = static_cast<int>(max_k.value_or(q_.longest));
  if (!check.context().device.is_cuda()) report_faults(0, 1);
}

SequenceTable SequenceTable::of_keys(const Checker& check, const PackedBatch& sequences,
                                     int64_t total_k) {
  const auto& [cu_q, cu_k, max_q, max_k] = sequences;
  if (!cu_k) {
    return {check,
            {.cu_seqlens_q = cu_q, .max_seqlen_q = cu_q ? max_q : max_k, .max_seqlen_k = max_k},
            total_k,
            total_k};
  }
  check.tensor({"cu_seqlens_k", cu_k}, 1);
  check.dtype({"cu_seqlens_k", cu_k}, kIndexTypes);
  check.in_range("the length of cu_seqlens_k", cu_k->size(0), 1, kMaxPackedTokens);
  // Without offsets or tokens of their own, all the sequences have no queries.
  SequenceTable table(check, {.max_seqlen_k = max_k}, 0, 0);
  check.require(max_k.has_value(), "cu_seqlens_k is given, so max_seqlen_k is needed");
  check.in_range("the number of keys", total_k, 0, kMaxPackedTokens);
  table.count_ = static_cast<int>(cu_k->size(0) - 1);
  table.k_.offsets = IndexView(*cu_k);
  table.k_.total = total_k;
  if (!check.context().device.is_cuda()) table.report_faults(0, 1);
  return table;
}

}  // namespace skiptile
