// Tables that are tied have one weight. A checkpoint need hold it only once, an update of one is an
// update of all, and where a plan places them alike their rows are in memory once.

#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"

namespace shardwright {

// By table index: the table that it is tied to, or else itself. Throws if a tie is invalid.
std::vector<size_t> tie_owners(const Model& model);

// Position weights lie beside a shard's rows, so a table that has some needs a copy of its own.
bool can_share_rows(const TableConfig& table);

// By table index: whether its shards use the memory of its owner's.
std::vector<bool> shares_rows(const Model& model, const Placement& placement);

// One for each tied table that could share its owner's rows, but is placed otherwise.
std::vector<std::string> warn_of_ties_apart(const Model& model, const Placement& placement);

}  // namespace shardwright
