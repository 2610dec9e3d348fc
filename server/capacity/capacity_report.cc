#include "shardwright/server/capacity/capacity_report.h"

#include <fmt/ranges.h>

#include "shardwright/formats/json.h"
#include "shardwright/formats/json_writer.h"
#include "shardwright/planner/report/phrases.h"
#include "shardwright/planner/report/text_report.h"

namespace shardwright::server {
namespace {

double headroom(const Capacity& capacity) {
  return capacity.most_qps() / capacity.question.qps - 1;
}

double utilization(const Capacity& capacity) {
  return capacity.sizing.replica.utilization(capacity.question.qps /
                                             static_cast<double>(capacity.live_replicas()));
}

std::string describe_fleet(const Capacity& capacity) {
  const auto& [layout, replica, replicas] = capacity.sizing;
  const int ranks = replica.work.ranks;
  return fmt::format("{} of {} and {}: {} of {}, with {} for a query's lookups.",
                     counted(capacity.sizing.machines(), "machine"), counted(replica.cores, "core"),
                     format_bytes(capacity.memory_bytes), counted(replicas, "replica"),
                     ranks == 1 ? "the whole model"
                                : fmt::format("{} ranks and a front end on each machine", ranks),
                     counted(replica.threads, "thread"));
}

std::string describe_load(const Capacity& capacity) {
  const CapacityQuestion& question = capacity.question;
  const std::string lost =
      question.spare_replicas > 0
          ? fmt::format(" with {} lost", counted(question.spare_replicas, "replica"))
          : "";
  return fmt::format(
      "At {:g} queries of {} a second{}, p99 is {} and the busiest machine is {} busy. It reaches "
      "{} at {:.0f} queries a second, which leaves {:.0f}% of headroom.",
      question.qps, counted(capacity.batch_size, "sample"), lost, format_time(capacity.p99_ms()),
      format_share(utilization(capacity), 1), format_time(question.p99_ms), capacity.most_qps(),
      100 * headroom(capacity));
}

std::string describe_work(const QueryWork& work) {
  return fmt::format("{} in lookups{}, {} in the dense layers and {} in messages.",
                     format_time(work.lookup_ms), work.ranks > 1 ? " on the busiest rank" : "",
                     format_time(work.dense_ms),
                     format_time(work.protocol_ms + work.shard_call_ms));
}

}  // namespace

std::vector<std::pair<std::string_view, std::string>> list_facts(const Capacity& capacity) {
  std::vector<std::pair<std::string_view, std::string>> facts = {
      {"Fleet", describe_fleet(capacity)},
      {"Load", describe_load(capacity)},
      {"Query", describe_work(capacity.sizing.replica.work)},
      {"Memory", fmt::format("The fullest machine has {} of shards, {}and {} for its servers.",
                             format_bytes(capacity.shard_bytes),
                             capacity.has_room_for_reload ? "as much again for a reload, " : "",
                             format_bytes(capacity.server_bytes))}};
  if (!capacity.extrapolated.empty()) {
    facts.emplace_back("Assumed", fmt::format("These parts are extrapolated: {}.",
                                              fmt::join(capacity.extrapolated, "; ")));
  }
  return facts;
}

std::string summarize_capacity(const Capacity& capacity) {
  std::string text;
  for (const auto& [label, sentence] : list_facts(capacity)) text += paragraph(label, sentence);
  return text;
}

std::string capacity_json(const Capacity& capacity) {
  const auto& [layout, replica, replicas] = capacity.sizing;
  const QueryWork& work = replica.work;
  JsonWriter json;
  json.begin_object().field("version", kFormatVersion).field("world_size", work.ranks);
  json.field("replicas", replicas).field("machines", capacity.sizing.machines());
  json.field("front_ends", capacity.plan.fleet->front_ends).field("cores", replica.cores);
  json.field("threads", replica.threads).field("spare_replicas", capacity.question.spare_replicas);
  json.field("batch_size", capacity.batch_size).field("qps", capacity.question.qps);
  json.field("p99_ms", capacity.p99_ms()).field("max_qps", capacity.most_qps());
  json.field("headroom", headroom(capacity)).field("utilization", utilization(capacity));
  json.field("lookup_ms", work.lookup_ms).field("dense_ms", work.dense_ms);
  json.field("messages_ms", work.protocol_ms + work.shard_call_ms);
  json.field("shard_bytes", capacity.shard_bytes).field("server_bytes", capacity.server_bytes);
  json.field("has_room_for_reload", capacity.has_room_for_reload);
  json.field("extrapolated", capacity.extrapolated).field("warnings", capacity.warnings);
  return json.end().finish();
}

}  // namespace shardwright::server
