// The one exception type that Shardwright throws.

#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include <fmt/base.h>

namespace shardwright {

enum class ErrorKind {
  kInvalidInput,  // The caller's config, plan, weights, batch or arguments. Exit code 2.
  kNoPlan,        // A model was to be sharded, but no plan fits. Exit code 3.
  kUnavailable,   // The machine lacks something: memory, a device, room on a disk. Exit code 1.
  kInternal,      // A fault in Shardwright. Exit code 1.
};

// The message names the table, feature or JSON path at fault, the value, and what is allowed.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

[[noreturn]] void throw_error(ErrorKind kind, fmt::string_view format, fmt::format_args args);

template <typename... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw_error(kind, format.str, fmt::make_format_args(args...));
}

// Throws ErrorKind::kInvalidInput.
template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw_error(ErrorKind::kInvalidInput, format.str, fmt::make_format_args(args...));
}

}  // namespace shardwright
