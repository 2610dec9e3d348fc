#include "shardwright/comm/joining.h"

#include <sched.h>

#include <cstdlib>
#include <future>
#include <thread>

#include "shardwright/comm/round.h"
#include "shardwright/comm/sockets.h"
#include "shardwright/core/error.h"

namespace shardwright {
namespace {

using std::chrono::milliseconds;

constexpr const char* kFormedKey = "shardwright/formed";
constexpr const char* kMasterAsSeenKey = "shardwright/master_as_seen";

bool has_local_master(const Rendezvous& at) {
  return at.master_address == "localhost" || is_loopback(at.master_address);
}

StoreAddress store_address(const Rendezvous& at, bool is_server) {
  StoreAddress address{at.master_address == "localhost" ? "127.0.0.1" : at.master_address,
                       at.master_port, is_server};
  if (is_server && at.listening_socket) {
    address.listening_socket = at.listening_socket;
  } else if (is_server && has_local_master(at)) {  // By itself it listens on every interface.
    address.listening_socket = listen_on(address.host, at.master_port).socket;
  }
  return address;
}

// After a failure, the old group's store answers until rank 0 has dropped that group.
KeyValueStore& reach_new_store(JoinBackend& backend, const Rendezvous& at, Deadline deadline) {
  for (;; std::this_thread::sleep_for(milliseconds(50))) {
    try {
      KeyValueStore& store = backend.open_store(store_address(at, false));
      if (at.launcher_hosts_store || !store.get(kFormedKey)) return store;
    } catch (const std::exception&) {  // It may have been the old one, closing.
      if (Deadline::clock::now() >= deadline) throw;
    }
    if (Deadline::clock::now() >= deadline) {
      fail(ErrorKind::kUnavailable, "rank 0 is still in an earlier group");
    }
    wait_for_listener(at.master_address, at.master_port, deadline);
  }
}

GroupAddress group_address(std::string prefix, KeyValueStore& store, const Route& route) {
  const char* interfaces = std::getenv("GLOO_SOCKET_IFNAME");
  const std::string names = interfaces == nullptr ? "" : interfaces;
  // On the master's host its name often resolves to loopback, where other hosts cannot follow.
  const std::optional<std::string> as_seen =
      is_loopback(route.local) ? store.get(kMasterAsSeenKey) : std::nullopt;
  return {std::move(prefix), names.substr(0, names.find(',')), as_seen.value_or(route.local)};
}

// Gloo's I/O thread spins for as long as a caller holds a connection's lock. If it wakes and takes
// that caller's core, a request stalls for a whole time slice: on two cores, 400 kB each way took
// 3.9 ms, not 1.1. Threads under SCHED_BATCH do not preempt on waking, and Gloo's inherit it.
void make_new_threads_patient() {
  const sched_param none = {};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &none);
}

// On a thread of its own.
std::shared_ptr<Communicator> join(JoinBackend& backend, const Rendezvous& at,
                                   milliseconds timeout) {
  const Deadline deadline = Deadline::clock::now() + timeout;
  const bool hosts_store = at.rank == 0 && !at.launcher_hosts_store;
  KeyValueStore* own = hosts_store ? &backend.open_store(store_address(at, true)) : nullptr;
  // The store's client would retry for twice the timeout, and log each try with a backtrace.
  const Route route = wait_for_listener(at.master_address, at.master_port, deadline);
  KeyValueStore& store = hosts_store ? *own : reach_new_store(backend, at, deadline);
  if (!at.launcher_hosts_store &&
      store.increment("shardwright/claims/" + std::to_string(at.rank)) > 1) {
    refuse("two processes claim to be rank {}", at.rank);
  }
  if (!is_loopback(route.remote)) store.set(kMasterAsSeenKey, route.remote);
  // Gloo would wait for a missing rank too, but not say which.
  const GroupAddress address =
      group_address(call_the_roll(store, at.rank, at.world_size, deadline), store, route);

  make_new_threads_patient();
  auto communicator = std::make_shared<Communicator>(backend.connect(address), timeout);
  if (at.rank == 0) store.set(kFormedKey, "1");
  communicator->connect_host();
  Round(*communicator, "join")
      .exchange_headers(HeaderPayload{});  // Rank 0 must not leave with the store too soon.
  return communicator;
}

}  // namespace

void keep_nccl_on_loopback(const Rendezvous& rendezvous) {
  if (has_local_master(rendezvous)) setenv("NCCL_SOCKET_IFNAME", "=lo", /*replace=*/0);
}

std::shared_ptr<Communicator> join_with(const std::shared_ptr<JoinBackend>& backend,
                                        const Rendezvous& rendezvous, milliseconds timeout) {
  check_timeout(timeout);
  if (rendezvous.rank < 0 || rendezvous.rank >= rendezvous.world_size) {
    refuse("rank {} is not in a world of {}", rendezvous.rank, rendezvous.world_size);
  }
  // A call to a store whose process is stopped never returns, so the joining thread may be left.
  std::packaged_task task([=] { return join(*backend, rendezvous, timeout); });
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
