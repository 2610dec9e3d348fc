// A 64-bit summary of a sequence of values, to notice that two differ by accident. It is no defence
// against someone who wants two to match. Checkpoints store digests, so the function cannot change.

#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>

#include "shardwright/core/random.h"

namespace shardwright {

class Digest {
 public:
  template <typename Number>
    requires std::is_integral_v<Number> || std::is_enum_v<Number>
  Digest& add(Number number) {
    state_ = std::rotl((state_ ^ static_cast<uint64_t>(number)) * 0x9e3779b97f4a7c15, 29) + 1;
    return *this;
  }

  Digest& add(std::span<const std::byte> bytes) {
    add(bytes.size());
    for (; bytes.size() >= sizeof(uint64_t); bytes = bytes.subspan(sizeof(uint64_t))) {
      uint64_t word = 0;
      std::memcpy(&word, bytes.data(), sizeof word);
      add(word);
    }
    for (const std::byte byte : bytes) add(byte);
    return *this;
  }

  Digest& add(std::string_view text) { return add(std::as_bytes(std::span(text))); }

  uint64_t value() const { return Random(state_).bits(); }

 private:
  uint64_t state_ = 0;
};

}  // namespace shardwright
