#include "shardwright/formats/file_descriptor.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "shardwright/core/error.h"
#include "shardwright/core/text.h"

namespace shardwright {

void fail_with_errno(std::string_view verb, const std::filesystem::path& path) {
  const int code = errno;
  constexpr std::array kFaultsOfThePath = {ENOENT, ENOTDIR, EISDIR,       EACCES, EPERM,
                                           EROFS,  ELOOP,   ENAMETOOLONG, ENXIO,  EBADF};
  const bool path_at_fault = std::ranges::count(kFaultsOfThePath, code) > 0;
  fail(path_at_fault ? ErrorKind::kInvalidInput : ErrorKind::kUnavailable, "cannot {} {}: {}", verb,
       in_quotes(path.native()), std::generic_category().message(code));
}

}  // namespace shardwright
