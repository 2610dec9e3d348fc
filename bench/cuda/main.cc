// The kernels' checks and benchmark in one file, which needs nothing but the NVIDIA driver.

#include <exception>
#include <string_view>
#include <vector>

#include <fmt/base.h>

#include "shardwright/bench/cuda/lookup_benchmark.h"
#include "shardwright/tests/cuda/kernel_checks.h"

namespace shardwright::cuda {
namespace {

constexpr int kExitSkipped = 77;  // As automake and CTest read it.
constexpr int kCallsPerRun = 100;
constexpr const char* kUsage = R"(usage: gpu_check [test | bench | bench-json]
Checks the kernels on the first GPU in CUDA_VISIBLE_DEVICES, and then times them.
Exit codes: 0 success; 1 a failure; 2 bad usage; 77 no GPU.
)";

bool run_checks(Gpu& gpu) {
  int failed = 0;
  const std::vector<KernelCheck> checks = kernel_checks();
  for (const KernelCheck& check : checks) {
    try {
      check.run_on(gpu);
      fmt::print("ok      {}\n", check.name);
    } catch (const Error& error) {
      fmt::print("FAILED  {}: {}\n", check.name, error.what());
      ++failed;
    }
  }
  fmt::print("{} passed, {} failed\n", std::ssize(checks) - failed, failed);
  return failed == 0;
}

// One object a line, with all that a rival needs to do the same work.
void print_json(const BenchWorkload& workload, double seconds, double peak_bytes_per_second) {
  fmt::print(R"({{"name": "{}", "rows": {}, "batch_size": {}, "bag_length": {}, "tables": [)",
             workload.name, workload.rows, workload.batch_size, workload.bag_length);
  for (const BenchTable& table : workload.tables) {
    fmt::print(R"({}["{}", {}])", &table == workload.tables.data() ? "" : ", ", table.type,
               table.dim);
  }
  fmt::print(R"(], "useful_bytes": {}, "peak_bytes_per_second": {}, "seconds": {}}})"
             "\n",
             workload.useful_bytes(), peak_bytes_per_second, seconds);
}

void run_benchmark(Gpu& gpu, bool as_json) {
  const double peak = gpu.peak_bytes_per_second();
  if (!as_json) fmt::print("{}, peak {:.0f} GB/s\n", gpu.name(), peak / 1e9);
  for (const BenchWorkload& workload : bench_workloads()) {
    const double seconds = seconds_per_call(workload, kCallsPerRun, gpu);
    if (as_json) {
      print_json(workload, seconds, peak);
      continue;
    }
    fmt::print("{:<20}{:9.1f} us{:9.0f} million rows/s{:5.0f}% of peak\n", workload.name,
               seconds * 1e6, static_cast<double>(workload.ids()) / seconds / 1e6,
               100 * static_cast<double>(workload.useful_bytes()) / seconds / peak);
  }
}

int run(std::string_view mode) {
  if (!mode.empty() && mode != "test" && mode != "bench" && mode != "bench-json") {
    fmt::print(stderr, "{}", kUsage);
    return 2;
  }
  Gpu& gpu = open_gpu(0);
  if (!mode.starts_with("bench") && !run_checks(gpu)) return 1;
  if (mode != "test") run_benchmark(gpu, mode == "bench-json");
  return 0;
}

}  // namespace
}  // namespace shardwright::cuda

int main(int argc, char** argv) {
  namespace cuda = shardwright::cuda;
  try {
    return cuda::run(argc == 1 ? "" : argc == 2 ? argv[1] : "--help");
  } catch (const std::exception& error) {
    const bool has_gpu = cuda::gpu_count() > 0;
    fmt::print(stderr, "{}: {}\n", has_gpu ? "error" : "skipped", error.what());
    return has_gpu ? 1 : cuda::kExitSkipped;
  }
}
