// The time and bytes that TorchRec 1.9.2 estimates for quantized inference, flaws included, so that
// plans can be compared on its terms. It counts no padding and no buffers.

#pragma once

#include <cstdint>
#include <memory>

#include "shardwright/planner/cost_model.h"

namespace shardwright {

std::unique_ptr<CostModel> make_torchrec_cost_model(const Topology& topology, int64_t batch_size);

}  // namespace shardwright
