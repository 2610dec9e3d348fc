// A released path.

#pragma once

#include "shardwright/sharding/types/stats.h"
