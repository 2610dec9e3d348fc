// The words that files, flags and messages use for enumerators.
//
// An enum E takes part by declaring `enum_names(E)` beside itself, which returns its words in the
// order of the enumerators. It can then be parsed, and printed by fmt.

#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include <fmt/base.h>

#include "shardwright/core/text.h"

namespace shardwright {

template <typename E>
concept NamedEnum = requires(E value) { enum_names(value); };

template <NamedEnum E>
constexpr std::string_view name_of(E value) {
  return enum_names(value)[static_cast<size_t>(value)];
}

// Case does not matter.
template <NamedEnum E>
std::optional<E> parse_enum(std::string_view word) {
  constexpr auto kNames = enum_names(E{});
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (equal_ignoring_case(word, kNames[i])) return static_cast<E>(i);
  }
  return std::nullopt;
}

// "SUM, MEAN, NONE".
template <NamedEnum E>
std::string allowed_words() {
  std::string words;
  for (const std::string_view name : enum_names(E{})) {
    words.append(words.empty() ? "" : ", ").append(name);
  }
  return words;
}

// Compiled once, so that fmt/base.h is all that a file needs to print an enum.
struct EnumFormatter : fmt::formatter<fmt::string_view> {
  fmt::appender write(std::string_view name, fmt::format_context& context) const;
};

}  // namespace shardwright

template <shardwright::NamedEnum E>
struct fmt::formatter<E> : shardwright::EnumFormatter {
  auto format(E value, format_context& context) const {
    return write(shardwright::name_of(value), context);
  }
};
