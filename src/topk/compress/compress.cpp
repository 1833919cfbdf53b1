#include "topk/compress/compress.h"

#include "core/backend.h"

namespace skiptile::topk {

int64_t compressed_rows(int64_t total_k, const Config& config) {
  const Context host;
  check_config({"topk.compress_keys", host}, config);
  return total_k < config.kernel ? 0 : (total_k - config.kernel) / config.stride + 1;
}

void run_compression(const Context& context, const Tensor& k, const Config& config,
                     const CompressedKeys& out, const SequenceTable& sequences) {
  const auto rows = static_cast<int>(out.keys.size(0));
  const WindowOffsets offsets(sequences, config, out.offsets, rows);
  run(context, offsets);
  if (rows == 0) return;
  run(context, CompressParams{{k.unsqueezed(0), out.keys.unsqueezed(0), config}, offsets, rows});
}

void compress_keys(const Context& context, const Tensor& k, const Config& config,
                   const CompressedKeys& out, const Sequences& sequences) {
  const Checker check("topk.compress_keys", context);
  check_config(check, config);
  check.tensor({"k", k}, 3);
  check.dtype({"k", k}, kFloatTypes);
  check.in_range("kv_heads times head_dim", k.size(1) * k.size(2), 0);
  const SequenceTable table = SequenceTable::of_keys(check, packed(sequences), k.size(0));
  constexpr DType kOffsetTypes[] = {DType::kInt32};
  check.shaped({"keys", out.keys}, {compressed_rows(k.size(0), config), k.size(1), k.size(2)});
  check.same_dtype({"keys", out.keys}, {"k", k});
  check.shaped({"offsets", out.offsets}, {table.count() + 1});
  check.dtype({"offsets", out.offsets}, kOffsetTypes);
  check.disjoint({{"keys", out.keys}, {"offsets", out.offsets}},
                 {{"k", k},
                  {"cu_seqlens_q", sequences.cu_seqlens_q},
                  {"cu_seqlens_k", sequences.cu_seqlens_k}});
  run_compression(context, k, config, out, table);
}

void update_compressed(const Context& context, const PagedCache& cache, const Tensor& page_table,
                       const Tensor& starts, const Tensor& lengths, const Config& config) {
  const Checker check("topk.update_compressed_", context);
  check_config(check, config);
  const Paging paging = check_paging(check, cache, {page_table, lengths}, config, 1);
  check.in_range("kv_heads times head_dim", cache.k.size(2) * cache.k.size(3), 0);
  check.shaped({"starts", starts}, {paging.batch});
  check.dtype({"starts", starts}, kIndexTypes);
  check.disjoint({{"cache.compressed", cache.compressed}}, {{"cache.k", cache.k},
                                                            {"cache.v", cache.v},
                                                            {"page_table", page_table},
                                                            {"starts", starts},
                                                            {"lengths", lengths}});
  const UpdateParams params{Windows(cache.k, cache.compressed, config), paging, IndexView(starts),
                            check.fault("starts[{}] is {}, but must be from 0 to its length {}")};
  for (int sequence = 0; sequence < paging.batch && !context.device.is_cuda(); ++sequence) {
    const auto [begin, end] = params.stale_windows(sequence);
    if (begin == end) continue;
    const int stride = params.rules.stride.value();
    paging.pages_are_good(sequence, (end - 1) * stride + params.rules.kernel,
                          paging.page_size.quotient(begin * stride), 1);
  }
  if (paging.batch > 0) run(context, params);
}

}  // namespace skiptile::topk
