#include "shardwright/server/fleet/shard_endpoint.h"

#include <algorithm>

#include "shardwright/server/protocol/protobuf_codec.h"
#include "shardwright/server/protocol/shards.pb.h"

namespace shardwright::server {

ReplicaStates ShardEndpoint::states() const {
  ReplicaStates states;
  for (const auto& [version, is_retired] : repository_.held()) {
    if (version->shards() == nullptr) continue;
    for (const WeightsState& state : version->shards()->states()) {
      states.push_back(
          {version->number(), version->digest(), state.digest, state.updates, is_retired});
    }
  }
  return states;
}

void ShardEndpoint::keep(const HeldState& wanted) const {
  for (const auto& [version, is_retired] : repository_.held()) {
    if (version->shards() != nullptr && version->shards()->keep(wanted.state))
      return repository_.keep(*version);
  }
  repository_.want(wanted.number, wanted.updates);
}

bool ShardEndpoint::serve(uint64_t state, const ShardRequest& request) const {
  return std::ranges::any_of(repository_.held(), [&](const HeldVersion& held) {
    return held.version->shards() != nullptr && held.version->shards()->serve(state, request);
  });
}

bool ShardEndpoint::reads_files() const {
  return std::ranges::any_of(repository_.held(), &ModelVersion::reads_files, &HeldVersion::version);
}

std::string ShardEndpoint::check(std::string_view request, bool is_draining) const {
  shards::v1::CheckRequest wanted;
  parse_message(request, wanted);
  if (wanted.has_version())
    keep({.number = wanted.version(),
          .state = wanted.state(),
          .updates = std::max<int64_t>(wanted.updates(), 0)});
  repository_.pass_over(
      {wanted.passed_over().data(), static_cast<size_t>(wanted.passed_over_size())});
  shards::v1::CheckResponse response;
  response.set_rank(options_.rank.value());
  response.set_is_draining(is_draining);
  for (const auto& [number, reason] : repository_.rejected()) response.add_rejected(number);
  for (const HeldState& held : states()) {
    shards::v1::CheckResponse::State& state = *response.add_states();
    state.set_number(held.number);
    state.set_version(held.version);
    state.set_state(held.state);
    state.set_updates(held.updates);
    state.set_is_retired(held.is_retired);
  }
  return response.SerializeAsString();
}

std::string ShardEndpoint::look_up(std::string_view request, Reservation& memory) const {
  shards::v1::LookupRequest message;
  parse_message(request, message);
  if (message.lookups().size() % sizeof(ShardLookup) != 0 || message.response_bytes() < 0)
    refuse("the lookup is malformed");
  if (message.response_bytes() > options_.limits.lookup_bytes) {
    reject(Code::kTooLarge, "the lookup gives {}, but the shard server's --max-lookup-size is {}",
           format_bytes(message.response_bytes()), format_bytes(options_.limits.lookup_bytes));
  }
  memory.resize(std::ssize(request) + 2 * message.response_bytes());
  std::vector<ShardLookup> lookups(message.lookups().size() / sizeof(ShardLookup));
  std::ranges::copy(std::as_bytes(std::span(message.lookups())),
                    std::as_writable_bytes(std::span(lookups)).begin());
  shards::v1::LookupResponse response;
  std::string& rows = *response.mutable_rows();
  rows.resize(message.response_bytes());
  if (!serve(message.state(), {.lookups = lookups,
                               .arrays = std::as_bytes(std::span(message.arrays())),
                               .response = std::as_writable_bytes(std::span(rows))})) {
    reject(Code::kNotFound, "the shard server does not hold that version or update");
  }
  return response.SerializeAsString();
}

}  // namespace shardwright::server
