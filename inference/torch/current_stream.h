// Without --config=cuda, no_current_stream.cc stands in for this.

#pragma once

namespace shardwright {

// This thread's current LibTorch stream on a GPU, as a cudaStream_t.
void* current_stream(int gpu);

}  // namespace shardwright
