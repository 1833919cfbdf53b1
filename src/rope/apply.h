#pragma once

#include "core/elements.h"
#include "core/fault.h"
#include "core/isa.h"
#include "rope/axis_map.h"

namespace skiptile::rope {

// q or k, as [batch, tokens, heads, head_dim].
struct Heads {
  void* data = nullptr;
  int count = 0;
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t channel_stride = 1;

  Heads() = default;
  explicit Heads(const Tensor& x)
      : data(x.data),
        count(static_cast<int>(x.size(-2))),
        batch_stride(x.rank == 4 ? x.stride(0) : 0),
        token_stride(x.stride(-3)),
        head_stride(x.stride(-2)),
        channel_stride(x.stride(-1)) {}

  SKIPTILE_HD int64_t offset(int64_t batch, int64_t token, int64_t head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }
};

// The cosines or the sines.
struct Table {
  const void* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

struct ApplyParams {
  Heads q;
  Heads k;
  DType dtype;
  int all_tokens;  // of the whole batch
  Divisor tokens;  // of one batch entry
  int frequencies;
  bool adjacent;
  bool vector_aligned;  // both halves of the rotated channels are whole 16-byte vectors

  Table cos;
  Table sin;
  DType table_dtype;
  int64_t table_rows;

  IndexView positions;  // [axes, batch, tokens]
  int axis_count;
  IndexView device_axes;
  uint32_t packed_axes[kMaxFrequencies / 16];  // two bits each; used without device_axes

  FaultSite bad_position;
  FaultSite bad_axis;

  SKIPTILE_HD int64_t axis_of(int frequency) const {
    if (device_axes.present()) return device_axes(frequency);
    return packed_axes[frequency / 16] >> (frequency % 16 * 2) & 3;
  }

  // The table row for one axis of a token, or -1 after reporting why there is none.
  SKIPTILE_HD int64_t row_of(int64_t axis, int batch, int token) const {
    if (axis < 0 || axis >= axis_count) {
      bad_axis.report(axis, axis_count);
      return -1;
    }
    const int64_t row = positions.present() ? positions(axis, batch, token) : token;
    if (row >= 0 && row < table_rows) return row;
    bad_position.report(row, token, batch, table_rows);
    return -1;
  }
};

void check_heads(const Checker& check, const Tensor& q, const std::optional<Tensor>& k);

// Checks the other arguments of a rotation, but for their overlap and their values.
ApplyParams describe_rotation(const Checker& check, const Tensor& q, const std::optional<Tensor>& k,
                              const char* table_name, const Tables& tables,
                              const ApplyOptions& options);

// The CPU refuses a bad position before anything is written.
void check_positions(const ApplyParams& params);

// apply(), for a caller that has its own name for the table.
void rotate(const Checker& check, const Tensor& q, const std::optional<Tensor>& k,
            const char* table_name, const Tables& tables, const ApplyOptions& options);

void run_cuda(const Context& context, const ApplyParams& params);
template <Isa>
void run_cpu(const ApplyParams& params);

}  // namespace skiptile::rope
