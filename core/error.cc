#include "shardwright/core/error.h"

#include <fmt/format.h>

namespace shardwright {

void throw_error(ErrorKind kind, fmt::string_view format, fmt::format_args args) {
  throw Error(kind, fmt::vformat(format, args));
}

}  // namespace shardwright
