// A released path.

#pragma once

#include "shardwright/sharding/types/outputs.h"
