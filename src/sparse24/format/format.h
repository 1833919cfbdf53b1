// Pruning, and conversions between dense matrices and the portable format.
#pragma once

#include "core/isa.h"
#include "sparse24/matrix.h"

namespace skiptile::sparse24 {

struct FormatParams {
  enum class Operation { kPrune, kCompress, kDecompress, kMask };

  Operation operation;
  Extent extent;
  int element_bytes;
  Encoding encoding;
  Matrix weight;  // the dense input
  Matrix out;     // the dense output
  Matrix scores;
  Matrix values;
  Meta meta;
  bool vector_aligned;  // rows are dense, aligned and fill whole words of meta
  FaultSite too_dense;
  bool* found_too_dense;  // set by the GPU

  // Throws for a group given by its index among all the groups.
  SKIPTILE_HD void report_too_dense(int64_t index) const {
    const int64_t row = index / extent.groups();
    too_dense.report(row % extent.rows, index % extent.groups() * 4, row / extent.rows);
  }
};

// Calls body(Bits{}) with the unsigned type of that many bytes.
template <class Body>
void with_bits(int bytes, Body&& body) {
  if (bytes == 1) {
    body(uint8_t{});
  } else if (bytes == 2) {
    body(uint16_t{});
  } else {
    body(uint32_t{});
  }
}

void run_cuda(const Context& context, const FormatParams& params);
template <Isa>
void run_cpu(const FormatParams& params);

}  // namespace skiptile::sparse24
