#include "shardwright/sharding/collective/rank_reload.h"

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <string>
#include <utility>

#include "shardwright/comm/round.h"
#include "shardwright/comm/together.h"
#include "shardwright/core/error.h"
#include "shardwright/sharding/collective/load_rank.h"
#include "shardwright/sharding/store/resizing.h"

namespace shardwright {
namespace {

// A request as it travels. The plan is checked only once the tables' new sizes are known.
std::string encode(const ReloadRequest& request) {
  std::string bytes;
  const auto add = [&](std::initializer_list<int64_t> numbers) {
    bytes.append(reinterpret_cast<const char*>(numbers.begin()), numbers.size() * sizeof(int64_t));
  };
  const auto add_text = [&](std::string_view text) {
    add({std::ssize(text)});
    bytes += text;
  };
  add({request.source != nullptr, request.plan.has_value()});
  add_text(request.checkpoint.native());
  if (!request.plan) return bytes;
  const ShardingPlan& plan = *request.plan;
  add({plan.world_size, plan.row_alignment, std::ssize(plan.tables)});
  for (const TableSharding& table : plan.tables) {
    add_text(table.module_path);
    add_text(table.table);
    add({static_cast<int64_t>(table.sharding_type), std::ssize(table.ranks)});
    for (const int rank : table.ranks) add({rank});
    add({std::ssize(table.shards)});
    for (const Block& shard : table.shards) {
      add({shard.row_offset, shard.column_offset, shard.rows, shard.columns});
    }
  }
  return bytes;
}

ReloadRequest decode(std::string_view bytes) {
  const auto take = [&](size_t count) {
    if (bytes.size() < count) fail(ErrorKind::kInternal, "a reload's request is cut short");
    return std::exchange(bytes, bytes.substr(count)).substr(0, count);
  };
  const auto next = [&] {
    int64_t number = 0;
    std::memcpy(&number, take(sizeof(number)).data(), sizeof(number));
    return number;
  };
  ReloadRequest request;
  if (next() != 0) request.source = &no_weights();
  const bool has_plan = next() != 0;
  request.checkpoint = take(next());
  if (!has_plan) return request;
  ShardingPlan& plan = request.plan.emplace();
  plan.world_size = static_cast<int>(next());
  plan.row_alignment = next();
  for (int64_t tables = next(); tables > 0; --tables) {
    TableSharding& table = plan.tables.emplace_back();
    table.module_path = take(next());
    table.table = take(next());
    table.sharding_type = static_cast<ShardingType>(next());
    for (int64_t ranks = next(); ranks > 0; --ranks)
      table.ranks.push_back(static_cast<int>(next()));
    for (int64_t shards = next(); shards > 0; --shards) {
      table.shards.push_back({next(), next(), next(), next()});
    }
  }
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
                           text = encode(request_);
                         }));
  const std::vector<std::string> texts = round.gather_text(text);
  round.exchange_headers(HeaderPayload{}, error_of([&] {
                           const auto leader = std::ranges::find_if_not(texts, &std::string::empty);
                           const ReloadRequest first = decode(*leader);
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
  ShardingPlan plan = request_.plan.value_or(serving_->plan());
  LoadInputs inputs = live_.reload_inputs(*serving_, plan, source ? *source : no_weights());

  // All ranks take the first reader's sizes, and so make the same plan.
  Communicator& communicator = *options_.group.communicator;
  std::vector<int64_t> sizes(serving_->placement.size());
  together(communicator, "reload", [&](const GiveUpCheck& /*check*/) {
    if (source) sizes = count_embeddings(inputs.model, *source);
  });
  const std::span<char> text(reinterpret_cast<char*>(sizes.data()), sizes.size() * sizeof(int64_t));
  const int reader = options_.group.source_rank.value_or(0);
  const std::string own =
      communicator.rank() == reader ? std::string(text.begin(), text.end()) : "";
  Round(communicator, "reload").gather_text(own)[reader].copy(text.data(), text.size());
  together(communicator, "reload", [&](const GiveUpCheck& /*check*/) {
    plan = resize(inputs, sizes, request_.plan.has_value(), options_);
  });
  loaded_ = std::make_shared<const Version>(load_rank(std::move(inputs), options_));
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
