#include "shardwright/comm/shared_memory.h"

#include <poll.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <utility>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

using std::chrono::microseconds;

// A rank that waits first spins, then offers its core to any other thread between looks, and then
// sleeps. Being woken takes about 50 us in a virtual machine, and more than that is not worth
// burning many times over. docs/processes.md has times with more ranks than cores.
constexpr microseconds kSpinning(2);
constexpr microseconds kYielding(200);

class SharedMemoryTransport final : public Transport {
 public:
  SharedMemoryTransport(std::shared_ptr<Transport> network,
                        std::vector<std::unique_ptr<HostLink>> links)
      : network_(std::move(network)), rank_(network_->rank()), links_(std::move(links)) {}

  int rank() const override { return rank_; }
  int world_size() const override { return static_cast<int>(links_.size()); }

  // Every rank finishes with its host before it turns to the network, so neither waits for the
  // other.
  void exchange(std::span<const Bytes> send, std::span<const MutableBytes> receive,
                Deadline deadline) override {
    send_.assign(send.begin(), send.end());
    receive_.assign(receive.begin(), receive.end());
    std::ranges::copy(std::exchange(send_[rank_], {}), std::exchange(receive_[rank_], {}).begin());
    awaited_.clear();
    bool uses_network = false;
    for (int peer = 0; peer < world_size(); ++peer) {
      if (is_done(peer)) continue;
      uses_network |= !links_[peer];
      if (!links_[peer]) continue;
      awaited_.push_back(peer);
      // A piece that was filled in place needs only word that it is ready.
      const SharedBuffers& buffers = links_[peer]->buffers();
      if (buffers.is_borrowed(send_[peer])) send_[peer] = kReady;
      if (buffers.offset_of(receive_[peer])) receive_[peer] = ready_;
    }
    try {
      finish_within_host(deadline);
      if (uses_network) network_->exchange(send_, receive_, deadline);
    } catch (...) {
      for (const std::unique_ptr<HostLink>& link : links_) {
        if (link) link->hang_up();
      }
      throw;
    }
  }

  void give_up() noexcept override { network_->give_up(); }

  bool joins_processes() const override { return true; }

  SharedBuffers* buffers_shared_with(int peer) const override {
    return links_[peer] ? &links_[peer]->buffers() : nullptr;
  }

 private:
  static constexpr std::array<std::byte, 1> kReady = {};

  bool is_done(int peer) const { return send_[peer].empty() && receive_[peer].empty(); }

  // Returns whether any bytes moved.
  bool move() {
    bool has_moved = false;
    for (const int peer : awaited_) has_moved |= links_[peer]->move(send_[peer], receive_[peer]);
    if (has_moved) std::erase_if(awaited_, [&](int peer) { return is_done(peer); });
    return has_moved;
  }

  void finish_within_host(Deadline deadline) {
    while (!awaited_.empty()) {
      if (move()) continue;
      const Deadline since = Deadline::clock::now();
      while (!move()) {
        const auto waited = Deadline::clock::now() - since;
        if (waited < kSpinning) continue;
        if (waited < kYielding) {
          sched_yield();
        } else if (sleep(deadline)) {
          break;
        }
      }
    }
  }

  // Returns whether any bytes moved after all. A rank that has gone may have left some behind.
  bool sleep(Deadline deadline) {
    const std::vector<int> peers = awaited_;
    std::vector<pollfd> sockets;
    for (const int peer : peers) {
      links_[peer]->announce_sleep(true);
      sockets.push_back({links_[peer]->socket(), POLLIN});
    }
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - Deadline::clock::now());
    const bool has_moved = move();
    if (!has_moved && left.count() > 0)
      poll(sockets.data(), sockets.size(), static_cast<int>(left.count()));
    int lost = -1;
    for (size_t i = 0; i < peers.size(); ++i) {
      links_[peers[i]]->announce_sleep(false);
      if (sockets[i].revents != 0 && !links_[peers[i]]->take_wake_ups() && lost < 0)
        lost = peers[i];
    }
    if (has_moved || move()) return true;
    if (lost >= 0) fail(ErrorKind::kUnavailable, "lost contact with rank {} (it has left)", lost);
    if (left.count() <= 0) fail(ErrorKind::kUnavailable, "rank {} did not answer", peers.front());
    return false;
  }

  const std::shared_ptr<Transport> network_;
  const int rank_;
  const std::vector<std::unique_ptr<HostLink>> links_;

  // What is left of the exchange at hand.
  std::vector<Bytes> send_;
  std::vector<MutableBytes> receive_;
  std::vector<int> awaited_;  // Ranks of this host.
  std::array<std::byte, 1> ready_ = {};
};

}  // namespace

std::shared_ptr<Transport> make_shared_memory_transport(
    std::shared_ptr<Transport> network, std::vector<std::unique_ptr<HostLink>> links) {
  return std::make_shared<SharedMemoryTransport>(std::move(network), std::move(links));
}

}  // namespace shardwright
