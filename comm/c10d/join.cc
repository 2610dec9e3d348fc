#include "shardwright/comm/c10d/join.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "shardwright/comm/c10d/adapter.h"
#include "shardwright/comm/c10d/nccl.h"
#include "shardwright/comm/round.h"
#include "shardwright/comm/sockets.h"
#include "shardwright/core/error.h"

namespace shardwright {
namespace {

using std::chrono::milliseconds;
using Store = c10::intrusive_ptr<c10d::Store>;

constexpr const char* kFormedKey = "shardwright/formed";
constexpr const char* kMasterAsSeenKey = "master_as_seen";

Store open_store(const Rendezvous& at, bool is_server, milliseconds timeout) {
  c10d::TCPStoreOptions options{.port = static_cast<uint16_t>(at.master_port),
                                .isServer = is_server,
                                .waitWorkers = false,
                                .timeout = timeout};
  const std::string host = at.master_address == "localhost" ? "127.0.0.1" : at.master_address;
  if (is_server && at.listening_socket) {
    options.masterListenFd = at.listening_socket;
  } else if (is_server && is_loopback(host)) {  // By itself the store listens on every interface.
    options.masterListenFd = listen_on(host, at.master_port).socket;
  }
  return c10::make_intrusive<c10d::TCPStore>(host, options);
}

// After a failure, the old group's store answers until rank 0 has dropped that group.
Store reach_new_store(const Rendezvous& at, milliseconds timeout, Deadline deadline) {
  for (;; std::this_thread::sleep_for(milliseconds(50))) {
    try {
      Store store = open_store(at, false, timeout);
      if (at.launcher_hosts_store || !store->check({kFormedKey})) return store;
    } catch (const c10::DistError&) {  // It may have been the old one, closing.
      if (Deadline::clock::now() >= deadline) throw;
    }
    if (Deadline::clock::now() >= deadline) {
      fail(ErrorKind::kUnavailable, "rank 0 is still in an earlier group");
    }
    wait_for_listener(at.master_address, at.master_port, deadline);
  }
}

// A launcher's store outlives groups, so each join has keys of its own.
Store keys_of_this_join(const Store& store, const Rendezvous& at) {
  const std::string attempt = "shardwright/" + at.attempt;
  const int64_t join = store->add(attempt + "/joins/" + std::to_string(at.rank), 1);
  if (join > 1 && !at.launcher_hosts_store) refuse("two processes claim to be rank {}", at.rank);
  return c10::make_intrusive<c10d::PrefixStore>(attempt + "/" + std::to_string(join), store);
}

std::string presence_key(int rank) { return "present/" + std::to_string(rank); }

// Gloo would wait for a missing rank too, but not say which.
void call_the_roll(c10d::Store& store, const Rendezvous& at, Deadline deadline) {
  const std::string world_size = std::to_string(at.world_size);
  store.set(presence_key(at.rank), world_size);
  std::vector<int> missing(at.world_size);
  std::iota(missing.begin(), missing.end(), 0);
  const auto arrived = [&](int rank) {
    if (!store.check({presence_key(rank)})) return false;
    const std::string theirs = store.get_to_str(presence_key(rank));
    if (theirs != world_size) {
      refuse("the world size is {} on rank {}, but {} on rank {}", world_size, at.rank,
             printable(theirs), rank);
    }
    return true;
  };
  const auto give_up = [&](std::string_view how) {
    constexpr size_t kMostNamed = 8;
    std::string ranks;
    for (size_t i = 0; i < std::min(missing.size(), kMostNamed); ++i) {
      ranks.append(i == 0 ? "" : ", ").append(std::to_string(missing[i]));
    }
    fail(ErrorKind::kUnavailable, "rank{} {}{} had not joined when {}",
         missing.size() == 1 ? "" : "s", ranks, missing.size() > kMostNamed ? " and more" : "",
         how);
  };
  for (milliseconds pause(1);; pause = std::min(2 * pause, milliseconds(50))) {
    std::vector<int> still_missing;
    try {
      std::ranges::remove_copy_if(missing, std::back_inserter(still_missing), arrived);
    } catch (const c10::Error&) {
      give_up("the master's store went away");
    }
    missing = std::move(still_missing);
    if (missing.empty()) return;
    if (Deadline::clock::now() >= deadline) give_up("the timeout passed");
    std::this_thread::sleep_for(pause);
  }
}

std::shared_ptr<gloo::transport::Device> network_device(c10d::Store& store, const Route& route) {
  const char* interfaces = std::getenv("GLOO_SOCKET_IFNAME");
  if (interfaces != nullptr && *interfaces != '\0') {
    const std::string names = interfaces;
    return c10d::ProcessGroupGloo::createDeviceForInterface(names.substr(0, names.find(',')));
  }
  // On the master's host its name often resolves to loopback, where other hosts cannot follow.
  const bool others_are_remote = is_loopback(route.local) && store.check({kMasterAsSeenKey});
  return c10d::ProcessGroupGloo::createDeviceForHostname(
      others_are_remote ? store.get_to_str(kMasterAsSeenKey) : route.local);
}

// Gloo's I/O thread spins for as long as a caller holds a connection's lock. If it wakes and takes
// that caller's core, a request stalls for a whole time slice: on two cores, 400 kB each way took
// 3.9 ms, not 1.1. Threads under SCHED_BATCH do not preempt on waking, and Gloo's inherit it.
void make_new_threads_patient() {
  const sched_param none = {};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &none);
}

// Closing NCCL in good order waits for the other ranks of the host, however long they take.
std::shared_ptr<Transport> dropped_within(milliseconds timeout, std::shared_ptr<Transport> owner) {
  Transport* const transport = owner.get();
  return {transport, [timeout, owner = std::move(owner)](Transport*) mutable {
            std::packaged_task drop([last = std::move(owner)]() mutable { last.reset(); });
            const std::future<void> dropped = drop.get_future();
            std::thread dropper(std::move(drop));
            dropped.wait_for(timeout) == std::future_status::ready ? dropper.join()
                                                                   : dropper.detach();
          }};
}

// On a thread of its own.
std::shared_ptr<Communicator> join(const Rendezvous& at, milliseconds timeout) {
  const Deadline deadline = Deadline::clock::now() + timeout;
  Store store;
  if (at.rank == 0 && !at.launcher_hosts_store) store = open_store(at, true, timeout);
  // The store's client would retry for twice the timeout, and log each try with a backtrace.
  const Route route = wait_for_listener(at.master_address, at.master_port, deadline);
  const Store master = store ? store : reach_new_store(at, timeout, deadline);
  store = keys_of_this_join(master, at);
  if (!is_loopback(route.remote)) store->set(kMasterAsSeenKey, route.remote);
  call_the_roll(*store, at, deadline);

  make_new_threads_patient();
  const auto options = c10d::ProcessGroupGloo::Options::create(timeout);
  options->devices.push_back(network_device(*store, route));
  options->threads = 1;  // They run c10d's collectives, which the adapter does not use.
  const auto gloo =
      c10::make_intrusive<c10d::ProcessGroupGloo>(store, at.rank, at.world_size, options);
  if (at.rank == 0) master->set(kFormedKey, "1");
  const auto make_cuda = [store, at, timeout](std::optional<int> named) {
    const int gpu = named.value_or(at.local_rank);
    return dropped_within(timeout, make_transport(make_nccl_backend(store, at, gpu, timeout),
                                                  {DeviceType::kCuda, gpu}));
  };
  auto communicator = std::make_shared<Communicator>(
      Backends{.cpu = make_transport(gloo), .make_cuda = make_cuda}, timeout);
  Round(*communicator, "join").confer(Note{});  // Rank 0 must not leave with the store too soon.
  return communicator;
}

}  // namespace

std::shared_ptr<Communicator> join_group(const Rendezvous& rendezvous, milliseconds timeout) {
  check_timeout(timeout);
  if (rendezvous.rank < 0 || rendezvous.rank >= rendezvous.world_size) {
    refuse("rank {} is not in a world of {}", rendezvous.rank, rendezvous.world_size);
  }
  // A call to a store whose process is stopped never returns, so the joining thread may be left.
  std::packaged_task task([rendezvous, timeout] { return join(rendezvous, timeout); });
  auto joined = task.get_future();
  std::thread joiner(std::move(task));
  const auto failure = [&](ErrorKind kind, std::string_view reason) {
    return Error(kind, "join failed on rank " + std::to_string(rendezvous.rank) + ": " +
                           std::string(reason.substr(0, reason.find('\n'))));
  };
  if (joined.wait_for(timeout + timeout / 2) != std::future_status::ready) {
    joiner.detach();
    throw failure(ErrorKind::kUnavailable, "the master's store or another rank stopped answering");
  }
  joiner.join();
  try {
    return joined.get();
  } catch (const Error& error) {
    throw failure(error.kind(), error.what());
  } catch (const std::exception& error) {
    throw failure(ErrorKind::kUnavailable, error.what());
  }
}

}  // namespace shardwright
