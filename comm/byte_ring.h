// A queue of bytes from one process to another, in memory that both have mapped.
//
// One thread writes and one reads, and neither ever waits here. Positions are taken modulo the
// capacity, so whatever the other process leaves in the memory, no access goes outside it.

#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

#include "shardwright/comm/transport.h"
#include "shardwright/core/arithmetic.h"

namespace shardwright {

// One end of it. The memory starts as zeros, and must outlive this.
class ByteRing {
 public:
  static constexpr size_t kHeaderBytes = 4 * kCacheLineBytes;

  // `memory` has kHeaderBytes, and then `capacity`, which is a power of two.
  ByteRing(std::byte* memory, size_t capacity)
      : memory_(memory), data_(memory + kHeaderBytes), capacity_(capacity) {}

  // Both move what they can, and return how much that was.

  size_t write(Bytes bytes) {
    if (capacity_ - (own_ - other_) < std::min(bytes.size(), most_at_once()))
      other_ = read_count().load();
    const MutableBytes room = next(bytes.size(), capacity_ - (own_ - other_));
    if (room.empty()) return 0;
    std::memcpy(room.data(), bytes.data(), room.size());
    written_count().store(own_ += room.size());
    return room.size();
  }

  size_t read(MutableBytes bytes) {
    if (other_ == own_) other_ = written_count().load();
    const MutableBytes filled = next(bytes.size(), other_ - own_);
    if (filled.empty()) return 0;
    std::memcpy(bytes.data(), filled.data(), filled.size());
    read_count().store(own_ += filled.size());
    return filled.size();
  }

 private:
  // They lie two lines apart, since CPUs fetch lines in pairs.
  std::atomic_ref<uint64_t> written_count() const {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(memory_));
  }
  std::atomic_ref<uint64_t> read_count() const {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(memory_ + 2 * kCacheLineBytes));
  }

  // So that the reader works on one part while the writer fills the next.
  size_t most_at_once() const { return capacity_ / 4; }

  MutableBytes next(size_t wanted, uint64_t available) const {
    const size_t at = own_ & (capacity_ - 1);
    return {data_ + at, std::min({wanted, available, capacity_ - at, most_at_once()})};
  }

  std::byte* memory_;
  std::byte* data_;
  size_t capacity_;
  uint64_t own_ = 0;    // The bytes that this end has moved.
  uint64_t other_ = 0;  // And the other end, when that was last read.
};

}  // namespace shardwright
