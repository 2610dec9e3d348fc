// What is particular to shared memory. It also runs every test that is ON_EACH_BACKEND.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "shardwright/comm/c10d/join.h"
#include "shardwright/comm/shared_buffers.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/test_group.h"

namespace shardwright {
namespace {

std::vector<std::string> shared_mappings() {
  std::vector<std::string> found;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    // The store has an io_uring.
    if (line.find(" rw-s ") != std::string::npos && !line.ends_with("[io_uring]"))
      found.push_back(line);
  }
  return found;
}

void expect_sums(Communicator& group) {
  const Tensor one = Tensor::vector(ScalarType::kInt64, 1);
  *one.view.as<int64_t>() = 1;
  group.all_reduce(one.view);
  EXPECT_EQ(*one.view.as<int64_t>(), group.world_size());
}

// So a crash leaves nothing, nobody can open it by a name, and the size of /dev/shm does not
// matter.
TEST(SharedMemory, IsInNoFileSystemAndGoesWithTheGroup) {
  run_ranks(Backend::kSharedMemory, 3, [](TestRank& me) {
    const std::vector<std::string> mappings = shared_mappings();
    EXPECT_EQ(mappings.size(), 2);
    for (const std::string& line : mappings) EXPECT_MENTIONS(line, "/memfd:shardwright (deleted)");
    me->barrier();
    me.communicator.reset();
    EXPECT_TRUE(shared_mappings().empty());
  });
}

TEST(SharedMemory, IsNotSharedWithAnotherUser) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  fork_ranks(3, [](const Rendezvous& at) {
    constexpr uid_t kNobody = 65534;
    const bool is_other = at.rank == 1;
    const bool has_changed = is_other && seteuid(kNobody) == 0;
    const std::shared_ptr<Communicator> group = join_group(at);
    const Tensor changed = Tensor::vector(ScalarType::kInt64, 1);
    *changed.view.as<int64_t>() = has_changed ? 1 : 0;
    group->all_reduce(changed.view);
    // A sandbox may have only the one user.
    const int expected = *changed.view.as<int64_t>() == 0 ? 2 : is_other ? 0 : 1;
    EXPECT_EQ(group->ranks_in_shared_memory(), expected);
  });
}

TEST(SharedMemory, ARankThatCannotMakeItUsesTheNetwork) {
  fork_ranks(2, [](const Rendezvous& at) {
    const rlimit limit{1 << 20, 1 << 20};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    const std::shared_ptr<Communicator> group = join_group(at);
    EXPECT_EQ(group->ranks_in_shared_memory(), 0);
    expect_sums(*group);
  });
}

TEST(SharedMemory, ARankThatSleepsIsWoken) {
  run_ranks(Backend::kSharedMemory, 2, [](TestRank& me) {
    for (int round = 0; round < 400; ++round) {
      // Around the time at which the other goes to sleep.
      if (round % 2 == me.rank) std::this_thread::sleep_for(std::chrono::microseconds(round));
      expect_sums(*me.communicator);
    }
  });
}

TEST(SharedMemory, AChildOfARankDoesNotHideThatItHasLeft) {
  run_ranks(Backend::kSharedMemory, 2, [](TestRank& me) {
    constexpr std::chrono::seconds kTimeout(2);
    me.set_timeout(kTimeout);
    if (me.rank == 0) {
      EXPECT_MENTIONS(outage([&] { me->barrier(); }), "lost contact with rank 1 (it has left)");
      return;
    }
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      std::this_thread::sleep_for(kTimeout + std::chrono::milliseconds(500));
      _exit(0);
    }
    me.communicator.reset();
    waitpid(child, nullptr, 0);
  });
}

TEST(SharedBuffers, BlocksDoNotOverlapAndAreUsedAgain) {
  alignas(kCacheLineBytes) std::array<std::byte, 1024> memory{};
  const MutableBytes own = MutableBytes(memory).first(512);
  int64_t pages_for = 384;
  const auto buffers =
      std::make_shared<SharedBuffers>(nullptr, own, MutableBytes(memory).last(512),
                                      [&](int64_t bytes) { return bytes <= pages_for; });
  Memory first = buffers->lend(100);
  const Memory second = buffers->lend(200);
  EXPECT_EQ(first.get(), own.data());
  EXPECT_EQ(buffers->offset_of({second.get(), 200}), 128);
  EXPECT_EQ(buffers->lend(1), nullptr);
  pages_for = 512;
  EXPECT_EQ(buffers->lend(129), nullptr);
  EXPECT_EQ(buffers->lend(128).get(), own.data() + 384);
  first.reset();
  EXPECT_EQ(buffers->lend(128).get(), own.data());

  EXPECT_EQ(buffers->borrow(500, 12).data(), memory.data() + 1012);
  EXPECT_TRUE(buffers->borrow(500, 13).empty());
  EXPECT_TRUE(buffers->borrow(-1, 1).empty());
}

}  // namespace
}  // namespace shardwright
