#include "shardwright/formats/checksum.h"

#include <algorithm>
#include <bit>

#include "shardwright/core/arithmetic.h"

// xxHash's own recipe for choosing an instruction set at run time. Packages leave out its source
// file that does so.
#define XXH_INLINE_ALL
#if defined(__x86_64__)
#define XXH_X86DISPATCH
#define XXH_DISPATCH_AVX2 1
#define XXH_TARGET_AVX2 __attribute__((target("avx2")))
#include <immintrin.h>
#endif
#include <xxhash.h>

namespace shardwright {
namespace {

#if defined(__x86_64__)
XXH_TARGET_AVX2 uint64_t hash_long_with_avx2(std::span<const std::byte> bytes) {
  return XXH3_hashLong_64b_internal(bytes.data(), bytes.size(), XXH3_kSecret, sizeof XXH3_kSecret,
                                    XXH3_accumulate_avx2, XXH3_scrambleAcc_avx2);
}
#endif

}  // namespace

uint32_t checksum_of(std::span<const std::byte> bytes) {
#if defined(__x86_64__)
  if (bytes.size() > XXH3_MIDSIZE_MAX && __builtin_cpu_supports("avx2")) {
    return static_cast<uint32_t>(hash_long_with_avx2(bytes));
  }
#endif
  return static_cast<uint32_t>(XXH3_64bits(bytes.data(), bytes.size()));
}

Blocks::Blocks(const TensorSpec& tensor, int64_t block_bytes)
    : tensor_bytes_(tensor.size_bytes), step_bytes_(block_bytes) {
  const int64_t row_bytes = tensor.row_bytes();
  if (row_bytes == 0 || row_bytes > block_bytes) return;
  const auto rows = std::bit_floor(static_cast<uint64_t>(block_bytes / row_bytes));
  step_bytes_ = static_cast<int64_t>(rows) * row_bytes;
}

int64_t Blocks::count() const { return ceil_div(tensor_bytes_, step_bytes_); }

int64_t Blocks::bytes_of(int64_t block) const {
  return std::min(step_bytes_, tensor_bytes_ - offset_of(block));
}

}  // namespace shardwright
