// The memory for a reload, which holds two versions at once. Row caches make that room: the new
// ones start smaller, until the old version has been freed. If that is not enough, the old ones
// shrink too, until the reload has failed or they are gone.

#pragma once

#include <optional>
#include <string>

#include "shardwright/sharding/store/version.h"

namespace shardwright {

// `next` has been placed for `model`, but not loaded.

// Says which rank or host cannot take both, if any.
std::optional<std::string> find_lack_of_room(const Model& model, const Version& next,
                                             const Version& old);

// Shrinks this process's old caches, and sets what the new ones must leave free.
void make_room(const Model& model, Version& next, const Version& old);

// Once `next` is loaded: lets its caches grow when `old` is freed.
void grow_caches_after(const Version& old, const Version& next);

}  // namespace shardwright
