// run_block() for every kernel.

#pragma once

#include "shardwright/quant/cuda/batch_body.h"
#include "shardwright/quant/cuda/long_bags_body.h"
#include "shardwright/quant/cuda/lookup_body.h"
#include "shardwright/quant/cuda/map_ids_body.h"
#include "shardwright/quant/cuda/one_id_bags_body.h"
#include "shardwright/quant/cuda/output_body.h"
#include "shardwright/quant/cuda/plain_bags_body.h"
#include "shardwright/quant/cuda/quantize_body.h"
#include "shardwright/quant/cuda/route_body.h"
#include "shardwright/quant/cuda/row_cache_body.h"
#include "shardwright/quant/cuda/small_call_body.h"
