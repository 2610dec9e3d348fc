// Ranks that die, stop, or never come.

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <functional>
#include <thread>
#include <vector>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "shardwright/comm/c10d/join.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/test_group.h"

namespace shardwright {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kTimeout(1500);

// Expects that `action` fails within twice the timeout, and returns its message.
std::string timely_outage(const std::function<void()>& action) {
  const Clock::time_point start = Clock::now();
  std::string message = outage(action);
  EXPECT_TRUE(Clock::now() - start <= 2 * kTimeout) << message;
  return message;
}

void sum_one(const TestRank& me) { me->all_reduce(Tensor::vector(ScalarType::kInt64, 1).view); }

ON_EACH_BACKEND(Failure);

TEST_P(Failure, ARankThatDiesFailsEverySurvivor) {
  for (const int victim : {0, 2}) {
    run(3, [&](TestRank& me) {
      me.set_timeout(kTimeout);
      if (me.rank == victim) {
        me.communicator.reset();
        me.die();
      }
      const std::string message = timely_outage([&] { sum_one(me); });
      EXPECT_MENTIONS(message, "all_reduce (round 1, header) failed");
      EXPECT_MENTIONS(outage([&] { me->barrier(); }),
                      "barrier cannot run, because the group is broken: " + message);
    });
  }
}

TEST_P(Failure, ARankThatStopsIsNamed) {
  run(2, [](TestRank& me) {
    me.set_timeout(kTimeout);
    if (me.rank == 0) me.freeze();
    EXPECT_EQ(
        timely_outage([&] { me->barrier(); }),
        "barrier (round 1, header) failed on rank 1: rank 0 did not answer (the timeout is 1.5 s)");
  });
}

TEST(Join, MakesAWriteToALostRankAnErrorAndNotASignal) {
  run_ranks(Backend::kGloo, 2, [](TestRank& me) {
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    close(ends[1]);
    EXPECT_EQ(write(ends[0], "x", 1), -1);  // As Gloo does, without MSG_NOSIGNAL.
    EXPECT_EQ(errno, EPIPE);
    me.communicator->barrier();
  });
}

TEST(Join, NamesTheRanksThatNeverCame) {
  fork_ranks(4, [](const Rendezvous& at) {
    if (at.rank % 2 == 1) return;
    EXPECT_MENTIONS(timely_outage([&] { join_group(at, kTimeout); }), "ranks 1, 3 had not joined");
  });
}

TEST(Join, WaitsForRankZeroToDropAnEarlierGroup) {
  fork_ranks(2, [](Rendezvous at) {
    std::shared_ptr<Communicator> group = join_group(at);
    if (at.rank == 0) std::this_thread::sleep_for(std::chrono::milliseconds(500));
    group.reset();
    at.listening_socket.reset();
    EXPECT_EQ(join_group(at)->world_size(), 2);
  });
}

TEST(Join, UnderALaunchersStoreIgnoresWhatEachNodeCountsAndWhatEarlierGroupsLeft) {
  // The first process is the launcher.
  fork_ranks(3, [](Rendezvous at) {
    if (at.rank == 0) {
      const c10d::TCPStore store("127.0.0.1", {.port = static_cast<uint16_t>(at.master_port),
                                               .isServer = true,
                                               .waitWorkers = false,
                                               .masterListenFd = at.listening_socket});
      c10d::TCPStore watcher("127.0.0.1", {.port = static_cast<uint16_t>(at.master_port)});
      return watcher.wait({"done/0", "done/1"}, std::chrono::seconds(60));
    }
    at = {at.rank - 1, 2, 0, at.master_address, at.master_port, /*launcher_hosts_store=*/true};
    c10d::TCPStore store("127.0.0.1", {.port = static_cast<uint16_t>(at.master_port)});
    if (at.rank == 1) {  // It once tried alone.
      EXPECT_MENTIONS(timely_outage([&] { join_group(at, kTimeout); }), "rank 0 had not joined");
      store.add("alone", 1);
    }
    store.wait({"alone"});
    for (int restart = 0; restart < 2; ++restart) {
      at.attempt = std::to_string(restart * at.rank);
      EXPECT_NO_THROW(join_group(at, std::chrono::seconds(20))->barrier());
    }
    store.add("done/" + std::to_string(at.rank), 1);
  });
}

TEST(Join, SaysSoIfThereIsNoMaster) {
  fork_ranks(2, [](const Rendezvous& at) {
    if (at.rank == 1) {
      EXPECT_MENTIONS(timely_outage([&] { join_group(at, kTimeout); }), "join failed on rank 1");
    }
  });
}

TEST(Join, GivesUpOnAMasterThatAcceptsButNeverAnswers) {
  fork_ranks(2, [](const Rendezvous& at) {
    if (at.rank == 0) TestRank{.backend = Backend::kGloo}.freeze();
    EXPECT_MENTIONS(timely_outage([&] { join_group(at, kTimeout); }), "join failed on rank 1");
  });
}

TEST(Join, ChecksTheEnvironment) {
  fork_ranks(1, [](const Rendezvous&) {
    clearenv();
    EXPECT_FALSE(launched_as_rank());
    EXPECT_MENTIONS(refusal(rendezvous_from_environment), "RANK is not set");
    for (const auto& [name, value] : {std::pair{"RANK", "2"},
                                      {"WORLD_SIZE", "2"},
                                      {"MASTER_ADDR", "localhost"},
                                      {"MASTER_PORT", "80x"}}) {
      setenv(name, value, 1);
    }
    EXPECT_TRUE(launched_as_rank());
    EXPECT_MENTIONS(refusal(rendezvous_from_environment),
                    "RANK is '2', but must be a whole number from 0 to 1");
    setenv("RANK", "1", 1);
    EXPECT_MENTIONS(refusal(rendezvous_from_environment), "MASTER_PORT is '80x'");
  });
}

}  // namespace
}  // namespace shardwright
