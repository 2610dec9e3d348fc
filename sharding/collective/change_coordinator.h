// What a group does about changes to its weights, once all ranks have been called together.

#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <span>

#include "shardwright/sharding/collective/rank_reload.h"

namespace shardwright {

enum class ChangeKind : int32_t { kNone, kUpdate, kStartReload, kContinueReload };

struct Outcome {
  ChangeReport report;
  std::shared_ptr<const Version> retired;  // To be freed by whoever asked, outside the pause.
};

// Why this rank calls a meeting, and what comes of it.
struct ChangeRequest {
  ChangeKind kind = ChangeKind::kNone;
  const RowUpdate* update = nullptr;
  std::exception_ptr error;  // About the update.
  const ReloadRequest* order = nullptr;
  std::future<Outcome> outcome;  // Set by the meeting. A reload's is ready only after later ones.
};

// For one thread at a time. Its arguments must outlive it.
class ChangeCoordinator {
 public:
  using Clock = std::chrono::steady_clock;

  // `on_swap` is called when another version has become current.
  ChangeCoordinator(LiveWeights& live, const RuntimeOptions& options, std::function<void()> on_swap)
      : live_(live), options_(options), on_swap_(std::move(on_swap)) {}

  // Every rank calls it with the same `kind`, by rank. `own` is null on one that has none.
  // A change that fails is no error here: only the ranks that asked for it are told.
  void hold(std::span<const ChangeKind> kind, ChangeRequest* own);

  bool is_reloading() const { return reload_.has_value(); }
  // When to call a meeting to continue the reload.
  Clock::time_point next_due() const { return next_due_; }
  void call_off_reload(const std::exception_ptr& reason);

 private:
  void update(ChangeRequest* own);
  void start_reload(ChangeRequest* own);
  void continue_reload();

  LiveWeights& live_;
  const RuntimeOptions& options_;
  const std::function<void()> on_swap_;

  std::optional<RankReload> reload_;
  std::promise<Outcome> reloaded_;
  Clock::duration interval_{};
  Clock::time_point next_due_;
};

}  // namespace shardwright
