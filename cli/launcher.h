// Starts ranks as processes on this host, for --processes.

#pragma once

#include <string>
#include <vector>

namespace shardwright::cli {

// Runs `command` once for each rank, in torchrun's environment, with the group on loopback. Returns
// when all have succeeded. Otherwise it throws one Error, for the failure that caused the others.
// No child outlives this process, however it ends. The process must have no other threads.
void launch_ranks(const std::vector<std::string>& command, int world_size);

// Replaces this process by `command`.
[[noreturn]] void hand_over(const std::vector<std::string>& command);

// In a child of launch_ranks(): leaves the message for the launcher to report, and returns true.
bool leave_error_for_launcher(const char* message);

}  // namespace shardwright::cli
