// Memory that one rank lends to another of its host, which fills it in place.
//
// The lender tells the other a block's offset. Both then name the block in an exchange, as the
// piece to receive and the piece to send, and no byte of it is copied.

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "shardwright/comm/transport.h"

namespace shardwright {

// Any thread may call.
class SharedBuffers : public std::enable_shared_from_this<SharedBuffers> {
 public:
  // Makes sure that the first so many of this rank's bytes have pages.
  using Reserve = std::function<bool(int64_t bytes)>;

  // `mapping` keeps both regions alive.
  SharedBuffers(Memory mapping, MutableBytes own, MutableBytes theirs, Reserve reserve);

  // It starts on a cache line. Null if there is no room.
  Memory lend(int64_t bytes);
  // Unset unless the piece is in a block from lend().
  std::optional<int64_t> offset_of(Bytes piece) const { return offset_in(own_, piece); }

  // Empty unless it lies within what the other rank can lend.
  MutableBytes borrow(int64_t offset, int64_t bytes) const;
  bool is_borrowed(Bytes piece) const { return offset_in(theirs_, piece).has_value(); }

 private:
  static std::optional<int64_t> offset_in(Bytes region, Bytes piece);

  const Memory mapping_;
  const MutableBytes own_;
  const MutableBytes theirs_;
  const Reserve reserve_;

  std::mutex mutex_;                 // Guards the rest.
  std::map<int64_t, int64_t> lent_;  // From each block's offset to its end.
  int64_t reserved_bytes_ = 0;
};

}  // namespace shardwright
