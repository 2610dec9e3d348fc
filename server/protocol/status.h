// Why a request was not answered, in terms that HTTP and gRPC both have.

#pragma once

#include <array>
#include <exception>
#include <string>

#include <fmt/format.h>

#include "shardwright/core/error.h"

namespace shardwright::server {

enum class Code {
  kOk,
  kInvalid,
  kTooLarge,
  kUnauthenticated,
  kNotFound,
  kUnimplemented,
  kOverloaded,
  kLate,
  kUnavailable,
  kUnreadable,  // Rows that stay in a checkpoint.
  kInternal,
};
constexpr auto enum_names(Code) {
  return std::array{"ok",          "invalid",       "too_large",  "unauthenticated",
                    "not_found",   "unimplemented", "overloaded", "late",
                    "unavailable", "unreadable",    "internal"};
}

struct Status {
  Code code = Code::kOk;
  std::string message;
};

// An Error for which the protocol has a finer code than its kind.
class RequestError : public Error {
 public:
  RequestError(Code code, const std::string& message)
      : Error(code < Code::kOverloaded ? ErrorKind::kInvalidInput : ErrorKind::kUnavailable,
              message),
        code_(code) {}

  Code code() const { return code_; }

 private:
  Code code_;
};

template <typename... Args>
[[noreturn]] void reject(Code code, fmt::format_string<Args...> format, Args&&... args) {
  throw RequestError(code, fmt::format(format, std::forward<Args>(args)...));
}

Status status_of(const std::exception& error);

}  // namespace shardwright::server
