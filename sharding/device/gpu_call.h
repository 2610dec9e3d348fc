// A released path.

#pragma once

#include "shardwright/sharding/types/gpu_call.h"
