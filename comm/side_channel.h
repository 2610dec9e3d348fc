// A transport for a second conversation of the same ranks. Its exchanges only wait here, until the
// owner of the real communicator makes them between two of its own rounds.

#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <span>

#include "shardwright/comm/round.h"

namespace shardwright {

// Every rank must make every exchange, as the rounds of loading do.
class SideChannel final : public Transport {
 public:
  SideChannel(int rank, int world_size) : rank_(rank), world_size_(world_size) {}

  int rank() const override { return rank_; }
  int world_size() const override { return world_size_; }

  // It has no deadline: the real rounds find out if a rank is lost.
  void exchange(std::span<const Bytes> send, std::span<const MutableBytes> receive,
                Deadline deadline) override;

  // These three are for one thread at a time.
  bool is_waiting();
  // Makes the exchange, once it is waiting on every rank.
  void carry(Round& round);
  // Makes that exchange throw, and all later ones.
  void close();

 private:
  struct Exchange {
    std::span<const Bytes> send;
    std::span<const MutableBytes> receive;
  };

  const int rank_;
  const int world_size_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Exchange> waiting_;
  bool is_closed_ = false;
};

}  // namespace shardwright
