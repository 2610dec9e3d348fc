#include "shardwright/core/digest.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace shardwright {

Digest& Digest::add(std::span<const std::byte> bytes) {
  state_ = XXH3_64bits_withSeed(bytes.data(), bytes.size(), state_);
  return *this;
}

}  // namespace shardwright
