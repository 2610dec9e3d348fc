#include "shardwright/tests/cuda/guarded_memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/error.h"

namespace shardwright::cuda {
namespace {

constexpr int64_t kAddressBytes = int64_t{8} << 30;
constexpr int64_t kGapBytes = 64;

void require(bool succeeded) {
  if (succeeded) return;
  std::perror("the emulated GPU's memory");
  std::abort();
}

}  // namespace

GuardedMemory::GuardedMemory()
    : start_(static_cast<std::byte*>(mmap(nullptr, kAddressBytes, PROT_NONE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  require(start_ != MAP_FAILED);
}

std::shared_ptr<std::byte> GuardedMemory::reserve(int64_t bytes) {
  if (in_use_.use_count() == 1) {
    require(madvise(start_, used_, MADV_DONTNEED) == 0);
    used_ = 0;
  }
  const int64_t taken = kGapBytes + round_up(bytes, kGapBytes) + kGapBytes;
  if (taken > kAddressBytes - used_) fail(ErrorKind::kInternal, "the emulated GPU is full");
  std::byte* const block = start_ + used_;
  used_ += taken;
  ASAN_POISON_MEMORY_REGION(block, taken);
  return {in_use_, block + kGapBytes};
}

void GuardedMemory::begin_life(std::byte* block, int64_t bytes) {
  ASAN_UNPOISON_MEMORY_REGION(block, bytes);
  std::memset(block, 0xff, bytes);
}

void GuardedMemory::end_life(std::byte* block, int64_t bytes) {
  ASAN_POISON_MEMORY_REGION(block, round_up(bytes, kGapBytes));
}

GuardedMemory::Open::Open(const GuardedMemory& memory) : memory_(memory) {
  require(mprotect(memory_.start_, memory_.used_, PROT_READ | PROT_WRITE) == 0);
}

GuardedMemory::Open::~Open() { require(mprotect(memory_.start_, memory_.used_, PROT_NONE) == 0); }

}  // namespace shardwright::cuda
