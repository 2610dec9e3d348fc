// Which of the kernels' builds this CPU runs. The best is chosen at run time.

#pragma once

#include <string>
#include <vector>

namespace shardwright {

// Those that are compiled in and that this CPU has, best first: {"AVX3", "AVX2", "SSE2"}.
std::vector<std::string> supported_instruction_sets();

std::string active_instruction_set();

// Whether the active one rounds a * b + c once. Weighted sums differ in the last bits if not.
bool kernels_fuse_multiply_add();

// For tests and benchmarks: makes the whole process use `name`. No lookup may be running.
void force_instruction_set(const std::string& name);

}  // namespace shardwright
