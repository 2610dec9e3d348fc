#pragma once

#include <gtest/gtest.h>

#include "shardwright/quant/cuda/gpu.h"

namespace shardwright {

// Skips its tests where there is no GPU.
class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    if (cuda::gpu_count() == 0) GTEST_SKIP() << "there is no GPU";
  }
};

}  // namespace shardwright
