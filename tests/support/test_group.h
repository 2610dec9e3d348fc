// Runs a test's body once for each rank of a group: on threads, or in real processes.

#pragma once

#include <functional>
#include <memory>
#include <string>

#include <gtest/gtest.h>

#include "shardwright/comm/communicator.h"
#include "shardwright/comm/rendezvous.h"

namespace shardwright {

// Under kMixed the even ranks share memory, and the others are as on hosts of their own.
enum class Backend { kThreads, kGloo, kSharedMemory, kMixed };

std::string name_of(Backend backend);

struct TestRank {
  int rank = 0;
  int world_size = 0;
  std::shared_ptr<Communicator> communicator;
  Backend backend = Backend::kThreads;

  Communicator* operator->() const { return communicator.get(); }

  // The group's back end, for a communicator of the test's own making.
  std::shared_ptr<Transport> transport() const;
  // Replaces the communicator, once all ranks are ready.
  void set_timeout(std::chrono::milliseconds timeout);

  // Neither returns. A process is sent SIGKILL, or SIGSTOP; a thread leaves, or falls silent.
  [[noreturn]] void die() const;
  [[noreturn]] void freeze() const;
};

// Expectations that fail on any rank fail the test, as does an exception.
void run_ranks(Backend backend, int world_size, const std::function<void(TestRank&)>& body);

// Forks a process for each rank, with a store's address on loopback, and leaves joining to `body`.
void fork_ranks(int world_size, const std::function<void(const Rendezvous&)>& body);

class OnEachBackend : public testing::TestWithParam<Backend> {
 protected:
  static void run(int world_size, const std::function<void(TestRank&)>& body) {
    run_ranks(GetParam(), world_size, body);
  }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define ON_EACH_BACKEND(Suite)                                                                     \
  using Suite = OnEachBackend;                                                                     \
  INSTANTIATE_TEST_SUITE_P(                                                                        \
      , Suite,                                                                                     \
      testing::Values(Backend::kThreads, Backend::kGloo, Backend::kSharedMemory, Backend::kMixed), \
      [](const auto& test) { return name_of(test.param); })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace shardwright
