#include "shardwright/core/enum_names.h"

#include <fmt/format.h>

namespace shardwright {

fmt::appender EnumFormatter::write(std::string_view name, fmt::format_context& context) const {
  return format(name, context);
}

}  // namespace shardwright
