// Times calibration's probes, each for about `seconds`, on the device of its topology.

#pragma once

#include "shardwright/cli/ranks.h"
#include "shardwright/inference/calibration/fit.h"

namespace shardwright::cli {

// On one thread.
Measurement time_lookups(const Probe& probe, double seconds);

// The batches lie on the GPU, and the calls are queued without waiting.
Measurement time_gpu_lookups(const Probe& probe, double seconds, int gpu);

// Every rank calls it. The result is rank 0's.
Measurement time_messages(const Probe& probe, double seconds, const Ranks& ranks,
                          const GpuOptions& gpus);

}  // namespace shardwright::cli
