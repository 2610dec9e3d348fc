#include "shardwright/tests/support/test_group.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <thread>
#include <vector>

#include "shardwright/comm/c10d/join.h"
#include "shardwright/comm/sockets.h"
#include "shardwright/comm/threads/thread_group.h"

namespace shardwright {
namespace {

struct Died {};
struct Froze {};

void report_exceptions(int rank, const std::function<void()>& body) {
  SCOPED_TRACE("rank " + std::to_string(rank));
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << "threw: " << error.what();
  }
}

void run_threads(int world_size, const std::function<void(TestRank&)>& body) {
  std::vector<std::shared_ptr<Transport>> transports = make_thread_group(world_size);
  std::vector<std::jthread> threads;
  threads.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    threads.emplace_back([&, rank] {
      TestRank me{rank, world_size, std::make_shared<Communicator>(Backends{transports[rank]})};
      try {
        report_exceptions(rank, [&] { body(me); });
      } catch (const Froze&) {
        return;                // Its transport stays, and says nothing.
      } catch (const Died&) {  // NOLINT(bugprone-empty-catch)
      }
      transports[rank].reset();
    });
  }
}

}  // namespace

std::string name_of(Backend backend) {
  return std::array{"threads", "gloo", "shared_memory", "mixed"}[static_cast<int>(backend)];
}

std::shared_ptr<Transport> TestRank::transport() const {
  return {communicator, &communicator->backend_for({})};
}

void TestRank::set_timeout(std::chrono::milliseconds timeout) {
  communicator->barrier();
  communicator = std::make_shared<Communicator>(Backends{transport()}, timeout);
}

void TestRank::die() const {
  if (backend != Backend::kThreads) std::raise(testing::Test::HasFailure() ? SIGTERM : SIGKILL);
  throw Died();
}

void TestRank::freeze() const {
  if (backend != Backend::kThreads) std::raise(testing::Test::HasFailure() ? SIGTERM : SIGSTOP);
  throw Froze();
}

void fork_ranks(int world_size, const std::function<void(const Rendezvous&)>& body) {
  const Listener listener = listen_on("127.0.0.1", 0);
  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (int rank = 0; rank < world_size; ++rank) {
    children.push_back(fork());
    ASSERT_GE(children.back(), 0);
    if (children.back() > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    unsetenv("GLOO_SOCKET_IFNAME");
    Rendezvous rendezvous{rank, world_size, rank, "127.0.0.1", listener.port};
    if (rank == 0) rendezvous.listening_socket = listener.socket;
    if (rank != 0) close(listener.socket);
    report_exceptions(rank, [&] { body(rendezvous); });
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  close(listener.socket);
  std::vector<pid_t> frozen;
  for (int rank = 0; rank < world_size; ++rank) {
    int status = 0;
    waitpid(children[rank], &status, WUNTRACED);
    if (WIFSTOPPED(status)) frozen.push_back(children[rank]);
    EXPECT_TRUE(status == 0 || WIFSTOPPED(status) ||
                (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL))
        << "rank " << rank << " ended with wait status " << status;
  }
  for (const pid_t child : frozen) {
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
  }
}

void run_ranks(Backend backend, int world_size, const std::function<void(TestRank&)>& body) {
  if (backend == Backend::kThreads) return run_threads(world_size, body);
  fork_ranks(world_size, [&](const Rendezvous& rendezvous) {
    const bool shares = backend == Backend::kSharedMemory ||
                        (backend == Backend::kMixed && rendezvous.rank % 2 == 0);
    setenv("SHARDWRIGHT_SHARED_MEMORY", shares ? "1" : "0", 1);
    TestRank me{rendezvous.rank, world_size, join_group(rendezvous), backend};
    const int sharing = backend == Backend::kMixed ? (world_size + 1) / 2 : world_size;
    EXPECT_EQ(me->ranks_in_shared_memory(), shares ? sharing - 1 : 0);
    body(me);
  });
}

}  // namespace shardwright
