// Copies rows between two strided tensors.
#pragma once

#include "core/rows.h"
#include "cpu/prefetch.h"
#include "cpu/simd.h"

namespace skiptile::cpu {
inline namespace SKIPTILE_ISA {

// One for each thread's range.
class RowCopier {
 public:
  // `total_bytes` is what the whole operation writes.
  RowCopier(RowShape shape, const WordRows& from, const WordRows& to, int64_t total_bytes)
      : shape_(shape),
        from_stride_(from.word_stride),
        to_stride_(to.word_stride),
        dense_(from_stride_ == shape.word_bytes && to_stride_ == shape.word_bytes),
        streaming_(dense_ && shape.word_bytes == 16 && shape.bytes() >= kCacheLine &&
                   total_bytes >= kStreamingBytes) {}

  RowCopier(const RowCopier&) = delete;
  RowCopier& operator=(const RowCopier&) = delete;

#ifdef __x86_64__
  ~RowCopier() {
    if (streaming_) _mm_sfence();
  }
#endif

  SKIPTILE_HD void copy(const std::byte* from, std::byte* to) const {
    const int64_t bytes = shape_.bytes();
#ifdef __x86_64__
    if (streaming_) {
      for (int64_t at = 0; at < bytes; at += 16) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), load<__m128i>(from + at));
      }
      return;
    }
#endif
    if (dense_) {
      memcpy(to, from, bytes);
      return;
    }
    switch (shape_.word_bytes) {
      case 1:
        return copy_words<uint8_t>(from, to);
      case 2:
        return copy_words<uint16_t>(from, to);
      case 4:
        return copy_words<uint32_t>(from, to);
      default:
        return copy_words<uint64_t>(from, to);
    }
  }

  SKIPTILE_HD void prefetch(const std::byte* from) const {
    if (dense_) cpu::prefetch(from, shape_.bytes());
  }

  void zero(std::byte* to) const {
    for (int64_t word = 0; word < shape_.words; ++word) {
      memset(to + word * to_stride_, 0, shape_.word_bytes);
    }
  }

 private:
  // An output this large will leave the cache anyway, so its lines are not read in first.
  static constexpr int64_t kStreamingBytes = 16 << 20;

  template <class Word>
  void copy_words(const std::byte* from, std::byte* to) const {
    for (int64_t word = 0; word < shape_.words; ++word) {
      store(to + word * to_stride_, load<Word>(from + word * from_stride_));
    }
  }

  RowShape shape_;
  int64_t from_stride_;
  int64_t to_stride_;
  bool dense_;
  bool streaming_;
};

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::cpu
