#pragma once

#include "shardwright/core/executor.h"
#include "shardwright/core/model.h"
#include "shardwright/core/progress.h"
#include "shardwright/core/weight_source.h"

namespace shardwright {

// `model`, with each float table's data_type set to the one with the smallest rows whose relative
// RMS error, sqrt(sum of squared errors / sum of squared values), is at most `max_error`. FP32
// always qualifies. A table that is already quantized keeps its type. Reads every float table once.
Model choose_data_types(Model model, const WeightSource& weights, double max_error,
                        Executor& executor, const ProgressCallback& progress = {});

}  // namespace shardwright
