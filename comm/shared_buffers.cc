#include "shardwright/comm/shared_buffers.h"

#include <utility>

#include "shardwright/core/arithmetic.h"

namespace shardwright {

SharedBuffers::SharedBuffers(Memory mapping, MutableBytes own, MutableBytes theirs, Reserve reserve)
    : mapping_(std::move(mapping)), own_(own), theirs_(theirs), reserve_(std::move(reserve)) {}

// The first gap that fits, so that call after call uses the same pages.
Memory SharedBuffers::lend(int64_t bytes) {
  if (bytes <= 0 || bytes > std::ssize(own_)) return nullptr;
  bytes = round_up(bytes, kCacheLineBytes);
  int64_t offset = 0;
  {
    const std::lock_guard lock(mutex_);
    for (auto block = lent_.begin(); block != lent_.end() && block->first - offset < bytes; ++block)
      offset = block->second;
    const int64_t end = offset + bytes;
    if (end > std::ssize(own_) || (end > reserved_bytes_ && !reserve_(end))) return nullptr;
    reserved_bytes_ = std::max(reserved_bytes_, end);
    lent_.emplace(offset, end);
  }
  return {own_.data() + offset, [self = shared_from_this(), offset](std::byte*) {
            const std::lock_guard lock(self->mutex_);
            self->lent_.erase(offset);
          }};
}

MutableBytes SharedBuffers::borrow(int64_t offset, int64_t bytes) const {
  if (!within(offset, std::ssize(theirs_)) || !within(bytes, std::ssize(theirs_) - offset))
    return {};
  return theirs_.subspan(offset, bytes);
}

std::optional<int64_t> SharedBuffers::offset_in(Bytes region, Bytes piece) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(piece.data()) - reinterpret_cast<uintptr_t>(region.data());
  if (piece.empty() || offset >= region.size()) return std::nullopt;
  return static_cast<int64_t>(offset);
}

}  // namespace shardwright
