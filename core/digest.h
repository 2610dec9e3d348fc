// A 64-bit summary of a sequence of values, to notice that two differ by accident. It is no defence
// against someone who wants two to match. It is a chain of XXH3 hashes, each the seed of
// the next. Ranks compare digests, so a change here raises kProtocol.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

namespace shardwright {

class Digest {
 public:
  template <typename Number>
    requires std::is_integral_v<Number> || std::is_enum_v<Number>
  Digest& add(Number number) {
    const auto word = static_cast<uint64_t>(number);
    return add(std::as_bytes(std::span(&word, 1)));
  }

  Digest& add(std::span<const std::byte> bytes);
  Digest& add(std::string_view text) { return add(std::as_bytes(std::span(text))); }

  uint64_t value() const { return state_; }

 private:
  uint64_t state_ = 0;
};

}  // namespace shardwright
