// One rank's part in a reload. It loads exactly as it did the first time, but on a thread of its
// own and over a side channel, so that the group goes on serving.

#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <thread>

#include "shardwright/comm/side_channel.h"
#include "shardwright/sharding/store/live_weights.h"
#include "shardwright/sharding/store/reload_request.h"

namespace shardwright {

// Its arguments, and the request's source, must outlive it. For one thread at a time.
class RankReload {
 public:
  // All ranks make one in the same round, or all throw. At least one has a request. The others take
  // the first such rank's plan, and open its checkpoint or, if it has none, are sent their shards.
  RankReload(Round& round, const ReloadRequest* request, const LiveWeights& live,
             const RuntimeOptions& options);
  RankReload(const RankReload&) = delete;
  RankReload& operator=(const RankReload&) = delete;
  // Calls the loading off, and waits for its thread.
  ~RankReload();

  struct Progress {
    bool has_moved = false;
    std::shared_ptr<const Version> loaded;  // Once every rank has its own.
  };
  // All ranks call it in the same round. If any has failed, all throw.
  Progress advance(Round& round);

 private:
  void share_request(Round& round, const ReloadRequest* own);
  void load();

  const LiveWeights& live_;
  const std::shared_ptr<const Version> serving_;
  RuntimeOptions options_;
  ReloadRequest request_;
  const std::shared_ptr<SideChannel> channel_;

  std::shared_ptr<const Version> loaded_;  // This and the next are the thread's until it is done.
  std::exception_ptr failure_;
  std::atomic<bool> is_done_ = false;
  std::jthread loader_;
};

}  // namespace shardwright
