#include "shardwright/comm/roll_call.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <span>
#include <thread>
#include <vector>

#include <fmt/ranges.h>

#include "shardwright/core/error.h"
#include "shardwright/core/text.h"

namespace shardwright {
namespace {

using std::chrono::milliseconds;

std::string new_token() {
  std::random_device source;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", source(), source(), source(), source());
}

std::string token_key(int rank) { return fmt::format("shardwright/token/{}", rank); }

std::string prefix_key(const std::string& token) { return "shardwright/prefix/" + token; }

class RollCall {
 public:
  RollCall(KeyValueStore& store, int rank, int world_size)
      : store_(store), rank_(rank), world_size_(world_size) {}

  // Returns whether every rank has been seen.
  bool poll() {
    if (token_.empty()) store_.set(token_key(rank_), token_ = new_token());
    if (prefix_.empty() && !take_prefix()) return false;
    std::vector<int> still_missing;
    for (const int rank : missing_) {
      if (!has_arrived(rank)) still_missing.push_back(rank);
    }
    missing_ = std::move(still_missing);
    return missing_.empty();
  }

  const std::string& prefix() const { return prefix_; }

  [[noreturn]] void give_up(std::string_view when) const {
    const auto named = std::span(missing_).first(std::min<size_t>(missing_.size(), 8));
    fail(ErrorKind::kUnavailable, "rank{} {}{} had not joined when {}",
         missing_.size() == 1 ? "" : "s", fmt::join(named, ", "),
         named.size() < missing_.size() ? " and more" : "", when);
  }

 private:
  std::string presence_key(int rank) const { return fmt::format("{}/present/{}", prefix_, rank); }

  bool take_prefix() {
    prefix_ = rank_ == 0 ? "shardwright/" + token_ : store_.get(prefix_key(token_)).value_or("");
    if (prefix_.empty()) return false;
    store_.set(presence_key(rank_), std::to_string(world_size_));
    missing_.resize(world_size_);
    std::iota(missing_.begin(), missing_.end(), 0);
    return true;
  }

  bool has_arrived(int rank) {
    const std::optional<std::string> theirs = store_.get(presence_key(rank));
    if (theirs && *theirs != std::to_string(world_size_)) {
      refuse("the world size is {} on rank {}, but {} on rank {}", world_size_, rank_,
             printable(*theirs), rank);
    }
    if (theirs || rank_ != 0) return theirs.has_value();
    // The token may be an earlier process's, which does no harm.
    if (const auto token = store_.get(token_key(rank))) store_.set(prefix_key(*token), prefix_);
    return false;
  }

  KeyValueStore& store_;
  const int rank_;
  const int world_size_;
  std::string token_;
  std::string prefix_;
  std::vector<int> missing_ = {0};
};

}  // namespace

std::string call_the_roll(KeyValueStore& store, int rank, int world_size, Deadline deadline) {
  RollCall roll(store, rank, world_size);
  for (milliseconds pause(1);; pause = std::min(2 * pause, milliseconds(50))) {
    try {
      if (roll.poll()) return roll.prefix();
    } catch (const Error&) {
      throw;
    } catch (const std::exception&) {
      roll.give_up("the master's store went away");
    }
    if (Deadline::clock::now() >= deadline) roll.give_up("the timeout passed");
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace shardwright
