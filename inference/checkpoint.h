#pragma once

#include "shardwright/core/model.h"
#include "shardwright/formats/safetensors.h"

namespace shardwright {

// `model`, completed, with any data_type that it leaves unstated taken from the config in the
// checkpoint's metadata. Throws if the two disagree on anything that could change an answer; they
// may differ in pooling factors, batch sizes, constraints and which tables they list.
Model reconcile_with_checkpoint(Model model, const SafetensorsFile& checkpoint);

}  // namespace shardwright
