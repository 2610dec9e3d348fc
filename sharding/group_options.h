// A released path.

#pragma once

#include "shardwright/sharding/types/group_options.h"
