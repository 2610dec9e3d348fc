#include "shardwright/server/fleet/front_end.h"

#include <algorithm>

#include "shardwright/server/fleet/replica_client.h"
#include "shardwright/server/runtime/log.h"

namespace shardwright::server {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kRouteInterval = 200ms;
// Requests wait this long for a rank that has lost its last replica, since one may be joining.
constexpr Clock::duration kRejoinTime = 2s;
// And this long for live replicas to load a version that they have in common.
constexpr Clock::duration kCatchUpTime = 30s;

// Of the versions up to that number.
std::optional<HeldState> latest_state(const RankStates& rank, int64_t most = kUnlimited) {
  std::optional<HeldState> latest;
  for (const ReplicaStates& replica : rank) {
    for (const HeldState& state : replica) {
      if (state.is_retired || state.number > most) continue;
      if (!latest ||
          std::tie(state.number, state.updates) > std::tie(latest->number, latest->updates))
        latest = state;
    }
  }
  return latest;
}

}  // namespace

FrontEnd::FrontEnd(const ServerOptions& options, const Credentials& credentials,
                   Repository& repository, BufferBudget& buffers)
    : options_(options),
      repository_(repository),
      buffers_(buffers),
      own_(options, repository),
      pool_(options, credentials, [this] { router_.wake(); }) {
  router_.start(kRouteInterval, [this] { route(); });
}

std::shared_ptr<const ModelVersion> FrontEnd::serving() const {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<const ModelVersion> version = target_ ? target_->version.lock() : nullptr;
  if (!version) reject(Code::kUnavailable, "{}", outage_.reason);
  return version;
}

void FrontEnd::run(Clock::time_point deadline, const Body& body) {
  std::unique_lock lock(mutex_);
  while (true) {
    if (const std::shared_ptr<const ModelVersion> version =
            target_ ? target_->version.lock() : nullptr) {
      ReplicaClient client({pool_, own_, buffers_}, target_->state.state, deadline);
      lock.unlock();
      try {
        return version->with_tables(&client,
                                    [&](const LookUp& look_up) { body(*version, look_up); });
      } catch (const StateLost&) {
        lock.lock();
        router_.wake();  // Under the lock, so that its answer cannot come before the wait.
      }
    } else if (!target_ && Clock::now() >= outage_.wait_until) {
      reject(Code::kUnavailable, "{}", outage_.reason);
    }
    if (routed_.wait_until(lock, deadline) == std::cv_status::timeout) {
      reject(Code::kLate, "the request's deadline passed while it waited for the shard servers");
    }
  }
}

FrontEnd::Survey FrontEnd::survey(const std::vector<HeldVersion>& held) const {
  Survey ranks;
  for (const HeldVersion& each : held) {
    for (const int rank : each.version->ranks()) ranks[rank];
  }
  for (auto& [rank, states] : ranks) {
    if (!pool_.has_rank(rank)) {
      states.push_back(own_.states());
      continue;
    }
    const std::shared_ptr<const Replicas> replicas = pool_.replicas(rank);
    for (const std::shared_ptr<Replica>& replica : *replicas) {
      if (ReplicaStates own = replica->states(); !own.empty()) states.push_back(std::move(own));
    }
  }
  return ranks;
}

std::optional<FrontEnd::Target> FrontEnd::choose(const std::vector<HeldVersion>& held,
                                                 const Survey& ranks) {
  std::erase_if(is_sound_, [](const auto& entry) { return entry.first.expired(); });
  std::vector<std::shared_ptr<ModelVersion>> versions;
  std::vector<RoutedVersion> routed;
  for (const auto& [version, is_retired] : held) {
    if (const auto known = is_sound_.find(version); known != is_sound_.end() && !known->second)
      continue;
    versions.push_back(version);
    RoutedVersion& entry = routed.emplace_back(version->digest());
    for (const int rank : version->ranks()) entry.ranks.push_back(&ranks.at(rank));
  }
  const std::optional<uint64_t> current =
      target_ ? std::optional(target_->state.state) : std::nullopt;
  const std::optional<Route> best = choose_route(routed, current, true);
  std::optional<Route> route = choose_route(routed, current, false);
  // A replica that does not follow holds the others back only for so long.
  if (!best || route->state == best->state || route->state.state != current)
    was_at_best_ = Clock::now();
  if (Clock::now() - was_at_best_ > options_.keep) route = best;
  if (!route) return std::nullopt;

  const std::shared_ptr<ModelVersion>& version = versions[route->version];
  if (!is_sound_.contains(version)) {
    try {
      // Only the state before the first update can be compared with a package's example.
      const bool has_first = is_servable(routed[route->version], version->digest());
      is_sound_[version] = warm_up(*version, has_first ? version->digest() : route->state.state);
    } catch (const std::exception&) {  // The shard servers failed, so it is tried again.
      return target_;
    }
  }
  if (!is_sound_[version]) return target_;
  return Target{version, route->state};
}

bool FrontEnd::warm_up(ModelVersion& version, uint64_t state) {
  ReplicaClient client({pool_, own_, buffers_}, state, Clock::now() + kCatchUpTime);
  try {
    version.warm_up(&client, state == version.digest());
    return true;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kUnavailable) throw;
    repository_.discard(version, error);
    return false;
  }
}

bool FrontEnd::is_rejected(int64_t number) const {
  return repository_.rejected().contains(number) ||
         std::ranges::any_of(options_.shards, [&](const auto& rank) {
           Replicas up = *pool_.replicas(rank.first);
           std::erase_if(up, std::not_fn(&Replica::is_up));
           return !up.empty() && std::ranges::all_of(up, [&](const auto& replica) {
             return replica->has_rejected(number);
           });
         });
}

std::vector<int64_t> FrontEnd::versions_to_pass_over(int64_t serving) const {
  std::vector<int64_t> rejected;
  for (const int64_t number : repository_.listed()) {
    if (number == serving) break;
    if (!is_rejected(number)) return rejected;
    rejected.push_back(number);
  }
  return {};
}

void FrontEnd::ask_for_common_state(const HeldVersion& newest, const Survey& ranks) {
  HeldState wanted{.number = newest.version->number(), .updates = kUnlimited};
  for (const auto& [rank, states] : ranks)
    wanted.number = std::min(wanted.number, latest_state(states).value_or(wanted).number);
  for (const int64_t number : repository_.listed()) {
    if (number > wanted.number || is_rejected(number)) continue;
    wanted.number = number;
    break;
  }
  // The rank that has the fewest updates of it may be unable to apply the next.
  for (const auto& [rank, states] : ranks) {
    const std::optional<HeldState> latest = latest_state(states, wanted.number);
    if (latest && latest->number == wanted.number && latest->updates < wanted.updates)
      wanted = *latest;
  }
  own_.keep(wanted);
  pool_.set_wanted(wanted);
}

std::pair<std::string, bool> FrontEnd::explain_outage(const ModelVersion& newest,
                                                      const Survey& ranks) const {
  for (const int rank : newest.ranks()) {
    if (!ranks.at(rank).empty() || !pool_.has_rank(rank)) continue;
    const std::shared_ptr<const Replicas> replicas = pool_.replicas(rank);
    const std::string why = replicas->empty()
                                ? "its name has no address"
                                : replicas->front()->address() + ": " +
                                      (replicas->front()->is_up() ? "it is still loading"
                                                                  : replicas->front()->why_down());
    return {fmt::format("rank {} has no live replica ({})", rank, why), true};
  }
  for (const int rank : newest.ranks()) {
    const RankStates& states = ranks.at(rank);
    if (std::ranges::any_of(states, [&](const ReplicaStates& replica) {
          return std::ranges::count(replica, newest.digest(), &HeldState::version) > 0;
        }))
      continue;
    const bool has_number = latest_state(states).value_or(HeldState{-1}).number == newest.number();
    return {fmt::format("rank {} {} version {}", rank,
                        has_number ? "has other weights, another plan or another device for"
                                   : "has not loaded",
                        newest.number()),
            false};
  }
  return {fmt::format("version {} has not warmed up, or its ranks have no update in common",
                      newest.number()),
          false};
}

void FrontEnd::route() {
  const std::vector<HeldVersion> held = repository_.held();
  if (held.empty()) return;
  const Survey ranks = survey(held);
  const std::optional<Target> next = choose(held, ranks);
  Outage outage;
  if (const std::shared_ptr<ModelVersion> version = next ? next->version.lock() : nullptr) {
    was_serving_ = Clock::now();
    repository_.keep(*version);
    if (version->shards() != nullptr) own_.keep(next->state);
    const std::vector<int64_t> passed_over = versions_to_pass_over(next->state.number);
    repository_.pass_over(passed_over);
    pool_.set_wanted(next->state, passed_over);
    if (!target_ || target_->state.state != next->state.state) {
      log_info("serving", {{"version", next->state.number}, {"updates", next->state.updates}});
    }
  } else {
    ask_for_common_state(held.front(), ranks);
    const auto [reason, lacks_replica] = explain_outage(*held.front().version, ranks);
    outage = {reason, was_serving_ + (lacks_replica ? kRejoinTime : kCatchUpTime)};
    if (reason != outage_.reason) log_warning("not_ready", {{"reason", reason}});
  }
  const std::lock_guard lock(mutex_);
  target_ = next;
  outage_ = outage;
  routed_.notify_all();
}

void FrontEnd::report(Scrape& scrape) const { pool_.report(scrape); }

int64_t FrontEnd::serving_updates() const {
  const std::lock_guard lock(mutex_);
  return target_ ? target_->state.updates : 0;
}

}  // namespace shardwright::server
