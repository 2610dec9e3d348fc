// Applies changes to the weights of a group. All ranks do that together, between requests.

#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "shardwright/sharding/collective/rank_reload.h"
#include "shardwright/sharding/lookup/shard_client.h"

namespace shardwright {

enum class ChangeKind : int32_t { kNone, kUpdate, kStartReload, kContinueReload };

struct Outcome {
  ChangeReport report;
  std::shared_ptr<const Version> retired;  // To be freed by whoever asked, outside the pause.
};

// A change that this rank asks for.
struct ChangeRequest {
  ChangeKind kind = ChangeKind::kNone;
  const std::vector<RowUpdate>* update = nullptr;
  std::exception_ptr error;  // About the update.
  const ReloadRequest* reload = nullptr;
  // Set by apply(), unless the change is put off. A reload's is ready only once it has finished.
  std::future<Outcome> outcome;
};

// What a round's headers say, if any rank asks for a change. All ranks hear the same.
struct ChangePending : RestartRequest {
  std::vector<ChangeKind> kinds;  // By rank.
  bool is_pinned = false;         // On any rank, so the weights must stay as they are for now.
};

// For one thread at a time. Its arguments must outlive it.
class ChangeCoordinator {
 public:
  using Clock = std::chrono::steady_clock;

  // `on_swap` is called when another version has become current.
  ChangeCoordinator(LiveWeights& live, const RuntimeOptions& options, std::function<void()> on_swap)
      : live_(live), options_(options), on_swap_(std::move(on_swap)) {}

  // Every rank calls it. `own` is null on a rank that asked for nothing. A change that fails is no
  // error here: only the ranks that asked for it are told.
  void apply(const ChangePending& pending, ChangeRequest* own);

  bool is_reloading() const { return reload_.has_value(); }
  // When to ask for kContinueReload.
  Clock::time_point next_due() const { return next_due_; }
  void cancel_reload(const std::exception_ptr& reason);

 private:
  void update(ChangeRequest* own);
  void start_reload(ChangeRequest* own);
  void continue_reload(bool is_pinned);

  LiveWeights& live_;
  const RuntimeOptions& options_;
  const std::function<void()> on_swap_;

  std::optional<RankReload> reload_;
  std::promise<Outcome> reloaded_;
  Clock::duration interval_{};
  Clock::time_point next_due_;
  std::optional<Clock::time_point> pinned_since_;  // For a reload that has loaded.
};

}  // namespace shardwright
