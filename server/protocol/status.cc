#include "shardwright/server/protocol/status.h"

#include <new>

#include "shardwright/core/read_error.h"

namespace shardwright::server {

Status status_of(const std::exception& error) {
  if (const auto* rejected = dynamic_cast<const RequestError*>(&error)) {
    return {rejected->code(), error.what()};
  }
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    return {Code::kOverloaded, "the server is out of memory"};
  }
  if (dynamic_cast<const ReadError*>(&error) != nullptr) return {Code::kUnreadable, error.what()};
  const auto* ours = dynamic_cast<const Error*>(&error);
  const ErrorKind kind = ours == nullptr ? ErrorKind::kInternal : ours->kind();
  return {kind == ErrorKind::kInvalidInput  ? Code::kInvalid
          : kind == ErrorKind::kUnavailable ? Code::kUnavailable
                                            : Code::kInternal,
          error.what()};
}

}  // namespace shardwright::server
