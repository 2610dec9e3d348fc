#include "shardwright/sharding/collective/rank_reload.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "shardwright/comm/round.h"
#include "shardwright/comm/together.h"
#include "shardwright/core/error.h"
#include "shardwright/sharding/collective/load_rank.h"

namespace shardwright {
namespace {

// A request as it travels: int64 numbers for the plan, and then the checkpoint's path.
std::string encode(const Version& placed, const ReloadRequest& request) {
  std::vector<int64_t> numbers = {request.source != nullptr, placed.topology.row_alignment};
  for (const TablePlacement& table : placed.placement) {
    numbers.insert(numbers.end(),
                   {static_cast<int64_t>(table.sharding_type), std::ssize(table.shards)});
    for (const Shard& shard : table.shards) {
      numbers.insert(numbers.end(), {shard.row_offset, shard.column_offset, shard.rows,
                                     shard.columns, shard.rank});
    }
  }
  return std::string(reinterpret_cast<const char*>(numbers.data()),
                     numbers.size() * sizeof(int64_t)) +
         request.checkpoint.string();
}

ReloadRequest decode(std::string_view text, const LiveWeights& live) {
  const auto next = [&] {
    int64_t number = 0;
    if (text.size() < sizeof(number)) fail(ErrorKind::kInternal, "a reload's request is cut short");
    std::memcpy(&number, text.data(), sizeof(number));
    text.remove_prefix(sizeof(number));
    return number;
  };
  ReloadRequest request;
  if (next() != 0) request.source = &no_weights();
  Topology topology = live.topology();
  topology.row_alignment = next();
  Placement placement(list_tables(live.model()).size());
  for (TablePlacement& table : placement) {
    table.sharding_type = static_cast<ShardingType>(next());
    for (int64_t shards = next(); shards > 0; --shards) {
      table.shards.push_back({{next(), next(), next(), next()}, static_cast<int>(next())});
    }
  }
  request.plan = to_plan(live.model(), topology, placement);
  request.checkpoint = text;
  return request;
}

enum class Stage : int64_t { kWorking, kWaiting, kLoaded, kFailed };

}  // namespace

RankReload::RankReload(Round& round, const ReloadRequest* request, const LiveWeights& live,
                       const RuntimeOptions& options)
    : live_(live),
      serving_(live.current()),
      options_(options),
      channel_(std::make_shared<SideChannel>(options.group.communicator->rank(),
                                             options.group.communicator->world_size())) {
  options_.group.communicator =
      std::make_shared<Communicator>(Backends{channel_}, options.group.communicator->timeout());
  share_request(round, request);
  or_abandon(round, "loading", [&] {
    loader_ = std::jthread([this] {
      failure_ = error_of([&] { load(); });
      is_done_ = true;
    });
  });
}

RankReload::~RankReload() { channel_->close(); }

void RankReload::share_request(Round& round, const ReloadRequest* own) {
  std::string text;
  round.exchange_headers(HeaderPayload{}, error_of([&] {
                           if (own == nullptr) return;
                           request_ = *own;
                           if (!request_.plan) request_.plan = serving_->plan();
                           LoadInputs inputs =
                               live_.reload_inputs(*serving_, *request_.plan, no_weights());
                           text = encode(place_version(inputs), request_);
                         }));
  const std::vector<std::string> texts = round.gather_text(text);
  round.exchange_headers(HeaderPayload{}, error_of([&] {
                           const auto leader = std::ranges::find_if_not(texts, &std::string::empty);
                           const ReloadRequest first = decode(*leader, live_);
                           if (own == nullptr) request_ = first;
                           std::optional<int>& source_rank = options_.group.source_rank;
                           const bool reader_has_no_request =
                               source_rank ? texts[*source_rank].empty()
                                           : std::ranges::any_of(texts, &std::string::empty);
                           if (first.source != nullptr && reader_has_no_request)
                             source_rank = leader - texts.begin();
                         }));
  options_.load_progress = request_.progress;
}

void RankReload::load() {
  std::shared_ptr<const WeightSource> source;
  together(*options_.group.communicator, "reload", [&](const GiveUpCheck& /*check*/) {
    if (options_.group.reads_weights()) source = request_.open(options_, live_.model());
  });
  loaded_ = std::make_shared<const Version>(load_rank(
      live_.reload_inputs(*serving_, *request_.plan, source ? *source : no_weights()), options_));
}

RankReload::Progress RankReload::advance(Round& round) {
  Stage own = channel_->is_waiting() ? Stage::kWaiting : Stage::kWorking;
  if (is_done_) own = failure_ ? Stage::kFailed : Stage::kLoaded;
  const std::vector<HeaderPayload> payloads =
      round.exchange_headers(HeaderPayload{static_cast<int64_t>(own)});
  const auto ranks_at = [&](Stage stage) {
    return std::ranges::count(payloads, static_cast<int64_t>(stage),
                              [](const HeaderPayload& payload) { return payload[0]; });
  };
  if (ranks_at(Stage::kWorking) > 0) return {};
  if (ranks_at(Stage::kWaiting) == std::ssize(payloads)) {
    channel_->carry(round);
    return {.has_moved = true};
  }
  if (ranks_at(Stage::kLoaded) == std::ssize(payloads)) return {.loaded = loaded_};
  round.exchange_headers(HeaderPayload{}, own == Stage::kFailed ? failure_ : nullptr);
  fail(ErrorKind::kInternal, "the ranks lost step while reloading");
}

}  // namespace shardwright
