#include "skiptile/attention.h"

#include <algorithm>

#include "attention/call.h"

namespace skiptile::attention {
namespace {

void set_key_lengths(const Checker& check, Call& call, Argument lengths) {
  call.sequences().key_lengths =
      check_lengths(check, lengths, call.shape().batch, call.shape().keys,
                    "key_lengths[{}] is {}, but k has {} tokens");
}

SequenceMask packed_sequences(const Checker& check, const Tensor& q, const SequenceTable& table,
                              int longest_keys) {
  check.in_range("sequences times heads", table.count() * q.size(1), 0, 1 << 28);
  return {table.count(), static_cast<int>(lesser<int64_t>(table.longest_q(), q.size(0))),
          longest_keys, true, true};
}

void set_extent(Call& call, const SequenceMask& extent) {
  const Interval reach = call.sequences().reach;
  call.sequences() = extent;
  call.sequences().reach = reach;
  call.engine().finds_segments = true;
}

void check_packed_queries(const Checker& check, const Tensor& q) {
  check.tensor({"q", q}, 3);
  check_queries(check, batched(q));
}

SequenceTable varlen_table(const Checker& check, const Tensor& q, const Tensor& k,
                           const Sequences& sequences) {
  const auto& [cu_q, cu_k, max_q, max_k] = sequences;
  return {check, {cu_q, cu_k, max_q, max_k}, q.size(0), k.size(0), ExtraQueries::kAllowed};
}

SequenceMask varlen_extent(const Checker& check, const Tensor& q, const Tensor& k,
                           const SequenceTable& table) {
  return packed_sequences(check, q, table,
                          static_cast<int>(lesser<int64_t>(table.longest_k(), k.size(0))));
}

// The queries and the size of a paged call.
struct PagedBatch {
  SequenceTable table;
  SequenceMask extent;

  PagedBatch(const Checker& check, const Tensor& q, const Tensor& k_pages, const Tensor& page_table,
             const PagedOptions& options) {
    const std::optional<Tensor>& cu_q = options.cu_seqlens_q;
    cu_q ? check_packed_queries(check, q) : check_queries(check, q);
    check.require(cu_q || !options.max_seqlen_q,
                  "max_seqlen_q is given, so cu_seqlens_q is needed");
    check.tensor({"k_pages", k_pages}, 4);
    check.in_range("the page size of k_pages", k_pages.size(1), 1, kMaxTokens);
    check.tensor({"page_table", page_table}, 2);
    check.in_range("the width of page_table", page_table.size(1), 0);
    const int64_t capacity = page_table.size(1) * k_pages.size(1);
    check.in_range("the number of tokens that page_table covers", capacity, 0, kMaxTokens);
    if (cu_q) {
      table = {check,
               {.cu_seqlens_q = cu_q, .max_seqlen_q = options.max_seqlen_q},
               q.size(0),
               q.size(0)};
      extent = packed_sequences(check, q, table, static_cast<int>(capacity));
    } else {
      extent = {static_cast<int>(q.size(0)), static_cast<int>(q.size(1)),
                static_cast<int>(capacity)};
    }
    check.shaped({"page_table", page_table}, {extent.count, page_table.size(1)});
  }
};

// For sizing a workspace, which does not depend on v.
Shape shape_without_values(const Checker& check, const Tensor& q, const Tensor& k) {
  return bind_inputs(check, batched(q), batched(k), batched(k), std::nullopt).shape;
}

// Where this is false, the call itself says what is wrong.
bool can_be_sized(const Tensor& tensor) {
  return tensor.rank == 4 && tensor.size(3) > 0 && tensor.size(3) <= kMaxHeadDim &&
         std::ranges::all_of(shape_of(tensor),
                             [](int64_t size) { return size >= 0 && size <= kMaxTokens; });
}

bool can_be_sized(const Tensor& q, const Tensor& k) {
  return can_be_sized(q) && can_be_sized(k) &&
         q.size(0) * q.size(2) <= (1 << 30) / (q.size(1) / 64 + 2);
}

}  // namespace

size_t workspace_bytes(const Tensor& q, const Tensor& k) {
  if (!can_be_sized(q, k)) return kEngineBytes;
  const Context context{q.device};
  const Shape shape = shape_without_values({"attention.dense", context}, q, k);
  return WorkspacePlan(q.device, shape, {shape.batch, shape.queries, shape.keys}, false).bytes;
}

size_t int8_workspace_bytes(const Tensor& q, const Tensor& k, const Tensor& v, int64_t sequences) {
  if (!can_be_sized(batched(q), batched(k)) || !can_be_sized(batched(v)) || k.size(-2) > q.size(-2))
    return 0;
  const Context context{q.device};
  const Checker check("attention.int8_workspace_bytes", context);
  check.in_range("sequences", sequences, 0, kMaxTokens);
  const Shape shape = bind_inputs(check, batched(q), batched(k), batched(v), std::nullopt).shape;
  return Int8Workspace(q.device, shape, static_cast<int>(sequences), nullptr).bytes;
}

void dense_behind(Gate gate, const Context& context, const Tensor& q, const Tensor& k,
                  const Tensor& v, const Tensor& out, Workspace workspace,
                  const DenseOptions& options, KeyPart part) {
  const Checker check("attention.dense", context);
  check_batched(check, q, k);
  check_keys(check, q, {"k", k}, {"v", v}, 4);
  Call call(check, q, k, v, options);
  const Argument lengths("key_lengths", options.key_lengths);
  set_key_lengths(check, call, lengths);
  if (options.mask) call.set_mask(*options.mask);
  call.engine().gate = gate;
  call.sequences().part = part;
  call.run_into(out, workspace, {{"k", k}, {"v", v}, lengths, {"mask", options.mask}});
}

void dense(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
           const Tensor& out, Workspace workspace, const DenseOptions& options) {
  dense_behind({}, context, q, k, v, out, workspace, options);
}

void block_sparse(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                  const Tensor& block_mask, const Tensor& out, Workspace workspace,
                  const BlockSparseOptions& options) {
  const Checker check("attention.block_sparse", context);
  check_batched(check, q, k);
  check_keys(check, q, {"k", k}, {"v", v}, 4);
  Call call(check, q, k, v, options);
  const Shape& shape = call.shape();
  const int64_t block = options.block_size;
  check.require(block == 64 || block == 128, "block_size is ", block, ", but must be 64 or 128");
  const Argument mask("block_mask", block_mask);
  check.tensor(mask, 4);
  check.dtype(mask, kBoolOnly);
  check.shaped(
      mask, {block_mask.size(0) == 1 ? 1 : shape.batch, block_mask.size(1) == 1 ? 1 : shape.heads,
             ceil_div(shape.queries, block), ceil_div(shape.keys, block)});
  const Argument lengths("key_lengths", options.key_lengths);
  set_key_lengths(check, call, lengths);

  SequenceMask& sequences = call.sequences();
  sequences.marks = IndexView(block_mask);
  for (const int dim : {0, 1}) {
    if (block_mask.size(dim) == 1) sequences.marks.strides[dim] = 0;
  }
  sequences.block_size = static_cast<int>(block);
  sequences.mark_shift = block == 64 ? 6 : 7;
  call.run_into(out, workspace, {{"k", k}, {"v", v}, mask, lengths});
}

size_t varlen_workspace_bytes(const Tensor& q, const Tensor& k, const Sequences& sequences) {
  const Context context{q.device};
  const Checker check("attention.varlen", context);
  check_packed_queries(check, q);
  check_keys(check, q, {"k", k}, {"v", k}, 3);
  const SequenceMask extent = varlen_extent(check, q, k, varlen_table(check, q, k, sequences));
  return WorkspacePlan(q.device, shape_without_values(check, q, k), extent, true).bytes;
}

void varlen(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
            const Sequences& sequences, const Tensor& out, Workspace workspace,
            const VarlenOptions& options) {
  const Checker check("attention.varlen", context);
  check_packed_queries(check, q);
  check_keys(check, q, {"k", k}, {"v", v}, 3);
  Call call(check, q, k, v, options);
  call.engine().sequences = varlen_table(check, q, k, sequences);
  set_extent(call, varlen_extent(check, q, k, call.engine().sequences));
  call.run_into(out, workspace,
                {{"k", k},
                 {"v", v},
                 {"cu_seqlens_q", sequences.cu_seqlens_q},
                 {"cu_seqlens_k", sequences.cu_seqlens_k}});
}

size_t paged_workspace_bytes(const Tensor& q, const Tensor& k_pages, const Tensor& page_table,
                             const PagedOptions& options) {
  const Context context{q.device};
  const Checker check("attention.paged", context);
  const PagedBatch batch(check, q, k_pages, page_table, options);
  return WorkspacePlan(q.device, shape_without_values(check, q, k_pages), batch.extent, true).bytes;
}

void paged(const Context& context, const Tensor& q, const Tensor& k_pages, const Tensor& v_pages,
           const Tensor& page_table, const Tensor& lengths, const Tensor& out, Workspace workspace,
           const PagedOptions& options) {
  const Checker check("attention.paged", context);
  const PagedBatch batch(check, q, k_pages, page_table, options);
  check_pages(check, q, {"k_pages", k_pages}, {"v_pages", v_pages});
  Call call(check, q, k_pages, v_pages, options);
  const Argument k_scale("k_scale", options.k_scale);
  const Argument v_scale("v_scale", options.v_scale);
  call.engine().k_scale = {check, k_scale, {"k_pages", k_pages}};
  call.engine().v_scale = {check, v_scale, {"v_pages", v_pages}};
  call.engine().sequences = batch.table;
  call.engine().paging = Paging(check, k_pages, page_table, lengths, 1, kMaxTokens);
  set_extent(call, batch.extent);
  call.run_into(out, workspace,
                {{"k_pages", k_pages},
                 {"v_pages", v_pages},
                 {"page_table", page_table},
                 {"lengths", lengths},
                 {"cu_seqlens_q", options.cu_seqlens_q},
                 k_scale,
                 v_scale});
}

}  // namespace skiptile::attention
