#pragma once

#include <span>
#include <string_view>

#include "shardwright/core/model.h"

namespace shardwright {

// The index of the table that a user means by "<module path>/<table>", or by a name that is unique.
size_t find_table(std::span<const TableRef> tables, std::string_view name);

}  // namespace shardwright
