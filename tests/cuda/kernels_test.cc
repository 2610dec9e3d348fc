#include "shardwright/bench/cuda/lookup_benchmark.h"
#include "shardwright/tests/cuda/gpu_test.h"
#include "shardwright/tests/cuda/kernel_checks.h"

namespace shardwright::cuda {
namespace {

class Kernels : public GpuTest, public testing::WithParamInterface<KernelCheck> {};

TEST_P(Kernels, MatchAPlainLoop) { EXPECT_NO_THROW(GetParam().run_on(open_gpu(gpu_count() - 1))); }

INSTANTIATE_TEST_SUITE_P(Cuda, Kernels, testing::ValuesIn(kernel_checks()),
                         [](const auto& test) { return test.param.name; });

using Benchmark = GpuTest;

TEST_F(Benchmark, EveryWorkloadComputesTheRightSums) {
  for (BenchWorkload workload : bench_workloads()) {
    workload.rows = 50;
    workload.batch_size = 3;
    EXPECT_NO_THROW(seconds_per_call(workload, 1, open_gpu(0)));
  }
}

TEST_F(Benchmark, CountsRowsIdsLengthsAndOutputs) {
  EXPECT_EQ(bench_workloads().front().useful_bytes(), 16 * 8192 * (20 * (132 + 4) + 4 + 512));
}

}  // namespace
}  // namespace shardwright::cuda
