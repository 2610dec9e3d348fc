#pragma once

#include <string>

#include "shardwright/core/error.h"

namespace shardwright {

// A lookup could not get rows from the checkpoint in which they stay. Other rows and other requests
// may be fine, so neither a group nor a fleet takes the rank for lost.
class ReadError : public Error {
 public:
  explicit ReadError(const std::string& message) : Error(ErrorKind::kUnavailable, message) {}
};

}  // namespace shardwright
