#include "shardwright/server/fleet/replica_pool.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/proto_utils.h>

#include <algorithm>
#include <list>
#include <utility>

#include "shardwright/server/fleet/grpc_time.h"
#include "shardwright/server/fleet/shard_endpoint.h"
#include "shardwright/server/protocol/shards.pb.h"
#include "shardwright/server/runtime/addresses.h"
#include "shardwright/server/runtime/log.h"

namespace shardwright::server {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kResolveInterval = 2s;
constexpr Clock::duration kCheckInterval = 200ms;
constexpr Clock::duration kCheckTimeout = 1s;

struct Check {
  std::shared_ptr<Replica> replica;
  grpc::ClientContext context;
  shards::v1::CheckResponse response;
  grpc::Status status;
  std::unique_ptr<grpc::ClientAsyncResponseReader<shards::v1::CheckResponse>> reader;

  // Returns whether it told anything new.
  bool conclude() const {
    if (status.error_code() == grpc::UNIMPLEMENTED)
      return replica->set_down("it is no shard server; start it with --rank");
    if (!status.ok()) return replica->set_down(status.error_message());
    if (response.rank() != replica->rank())
      return replica->set_down(fmt::format("it serves rank {}", response.rank()));
    ReplicaStates states;
    for (const auto& held : response.states()) {
      states.push_back(
          {held.number(), held.version(), held.state(), held.updates(), held.is_retired()});
    }
    return replica->set_up(std::move(states),
                           {response.rejected().begin(), response.rejected().end()},
                           response.is_draining());
  }
};

}  // namespace

ReplicaPool::ReplicaPool(const ServerOptions& options, const Credentials& credentials,
                         std::function<void()> on_change)
    : options_(options), credentials_(credentials), on_change_(std::move(on_change)) {
  for (const auto& [rank, endpoints] : options.shards) ranks_[rank];
  resolver_.start(kResolveInterval, [this] { resolve(); });
  checker_ = std::jthread([this](const std::stop_token& stop) { check(stop); });
}

std::shared_ptr<const Replicas> ReplicaPool::replicas(int rank) const {
  const std::lock_guard lock(mutex_);
  return ranks_.at(rank).replicas;
}

void ReplicaPool::set_wanted(std::optional<HeldState> wanted, std::vector<int64_t> passed_over) {
  const std::lock_guard lock(mutex_);
  wanted_ = wanted;
  passed_over_ = std::move(passed_over);
}

void ReplicaPool::prepare(grpc::ClientContext& context, Clock::time_point deadline) const {
  context.set_deadline(to_timespec(deadline));
  if (!credentials_.shard_token.empty())
    context.AddMetadata("authorization", "Bearer " + credentials_.shard_token);
}

void ReplicaPool::resolve() {
  for (const auto& [rank, endpoints] : options_.shards) {
    const std::shared_ptr<const Replicas> before = replicas(rank);
    Replicas now;
    for (const Endpoint& endpoint : endpoints) {
      Resolved& resolved = resolved_[endpoint];
      try {
        resolved = {resolve_addresses(endpoint)};
      } catch (const Error& error) {  // Its last addresses stay.
        if (std::exchange(resolved.problem, error.what()) != error.what())
          log_warning("name_unresolved", {{"rank", rank}, {"reason", error.what()}});
      }
      for (const Endpoint& address : resolved.addresses) {
        if (std::ranges::count(now, address.text(), &Replica::address) > 0) continue;
        const auto known = std::ranges::find(*before, address.text(), &Replica::address);
        now.push_back(known != before->end() ? *known : connect(rank, address, endpoint.host));
      }
    }
    // A name can lag behind its servers, so one that it has dropped stays while it answers.
    for (const std::shared_ptr<Replica>& replica : *before) {
      if (replica->is_up() && std::ranges::count(now, replica) == 0) now.push_back(replica);
    }
    const std::lock_guard lock(mutex_);
    ranks_.at(rank).replicas = std::make_shared<const Replicas>(std::move(now));
  }
}

std::shared_ptr<Replica> ReplicaPool::connect(int rank, const Endpoint& address,
                                              const std::string& host) const {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 250);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 2000);  // In fact, the time to connect.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);       // A host that is gone resets nothing.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 5000);
  arguments.SetMaxReceiveMessageSize(-1);
  std::shared_ptr<grpc::ChannelCredentials> security = grpc::InsecureChannelCredentials();
  if (!credentials_.shard_ca.empty()) {
    security =
        grpc::SslCredentials({credentials_.shard_ca, credentials_.key, credentials_.certificate});
    arguments.SetSslTargetNameOverride(host);
  }
  const std::string target = (address.text().starts_with('[') ? "ipv6:" : "ipv4:") + address.text();
  return std::make_shared<Replica>(rank, address.text(),
                                   grpc::CreateCustomChannel(target, security, arguments));
}

void ReplicaPool::check(const std::stop_token& stop) {
  grpc::CompletionQueue queue;
  std::list<Check> checks;
  const auto start_checks = [&] {
    shards::v1::CheckRequest request;
    if (const std::lock_guard lock(mutex_); wanted_) {
      request.set_version(wanted_->number);
      request.set_state(wanted_->state);
      request.set_updates(wanted_->updates);
      request.mutable_passed_over()->Assign(passed_over_.begin(), passed_over_.end());
    }
    for (const auto& [rank, endpoints] : options_.shards) {
      const std::shared_ptr<const Replicas> all = replicas(rank);
      for (const std::shared_ptr<Replica>& replica : *all) {
        if (std::ranges::count(checks, replica, &Check::replica) > 0) continue;
        Check& check = checks.emplace_back();
        check.replica = replica;
        prepare(check.context, Clock::now() + kCheckTimeout);
        check.reader =
            grpc::TemplatedGenericStub<shards::v1::CheckRequest, shards::v1::CheckResponse>(
                replica->channel())
                .PrepareUnaryCall(&check.context, kCheckMethod, request, &queue);
        check.reader->StartCall();
        check.reader->Finish(&check.response, &check.status, &check);
      }
    }
  };
  for (Clock::time_point next = Clock::now(); !stop.stop_requested() || !checks.empty();) {
    if (Clock::now() >= next) {
      if (!stop.stop_requested()) start_checks();
      next = Clock::now() + kCheckInterval;
    }
    void* tag = nullptr;
    if (bool ok = false;
        queue.AsyncNext(&tag, &ok, to_timespec(next)) != grpc::CompletionQueue::GOT_EVENT)
      continue;
    if (static_cast<Check*>(tag)->conclude()) notify();
    checks.remove_if([&](const Check& check) { return &check == tag; });
  }
}

void ReplicaPool::report(Scrape& scrape) const {
  for (const auto& [rank, own] : ranks_) {
    const std::shared_ptr<const Replicas> all = replicas(rank);
    for (const std::shared_ptr<Replica>& replica : *all) replica->report(scrape);
    scrape.add({"hedged_calls_total",
                "Lookups that were sent to a second replica because the first was slow."},
               own.hedging.hedges(), {{"rank", std::to_string(rank)}});
  }
}

}  // namespace shardwright::server
