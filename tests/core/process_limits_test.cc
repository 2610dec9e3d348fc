#include "shardwright/core/process_limits.h"

#include <gtest/gtest.h>

#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

TEST(ProcessLimits, TheTightestControlGroupAboveTheProcessCounts) {
  const ScratchFolder root;
  std::filesystem::create_directories(root / "proc/self");
  std::filesystem::create_directories(root / "sys/fs/cgroup/pod/container");
  const int unlimited = usable_cpus(root / "");
  root.write("proc/self/cgroup", "0::/pod/container\n");
  root.write("sys/fs/cgroup/pod/container/cpu.max", "max 100000\n");
  EXPECT_EQ(usable_cpus(root / ""), unlimited);
  root.write("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  EXPECT_EQ(usable_cpus(root / ""), std::min(unlimited, 2));
  root.write("sys/fs/cgroup/pod/cpu.max", "20000 100000\n");
  EXPECT_EQ(usable_cpus(root / ""), 1);

  root.write("proc/meminfo", "MemAvailable: 8 kB\n");
  EXPECT_EQ(available_host_bytes(root / ""), 8192);
  root.write("sys/fs/cgroup/pod/memory.max", "5000\n");
  root.write("sys/fs/cgroup/pod/memory.stat", "anon 1000\nfile 3000\n");
  EXPECT_EQ(available_host_bytes(root / ""), 4000);
}

}  // namespace
}  // namespace shardwright
