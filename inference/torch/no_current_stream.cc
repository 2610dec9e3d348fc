#include "shardwright/inference/torch/current_stream.h"

namespace shardwright {

// Never reached: such a build loads no model on a GPU.
void* current_stream(int /*gpu*/) { return nullptr; }

}  // namespace shardwright
