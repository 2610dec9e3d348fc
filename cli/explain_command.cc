#include <fmt/format.h>

#include "shardwright/cli/command.h"
#include "shardwright/cli/console.h"
#include "shardwright/cli/plan_review.h"
#include "shardwright/formats/output_file.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/planner/planner.h"
#include "shardwright/planner/report/html_report.h"
#include "shardwright/planner/report/phrases.h"
#include "shardwright/planner/report/text_report.h"

namespace shardwright::cli {
namespace {

void write_ranks(const PlanBreakdown& plan, JsonWriter& json) {
  json.key("ranks").begin_array();
  for (const RankBreakdown& rank : plan.ranks) {
    json.begin_object(JsonLayout::kOneLine).field("time_ms", rank.time_ms());
    json.field("lookup_ms", rank.lookup_ms).field("traffic_ms", rank.traffic_ms);
    json.field("messages_ms", rank.messages_ms).field("bytes", rank.bytes);
    json.field("capacity_bytes", rank.capacity_bytes == kUnlimited
                                     ? std::nullopt
                                     : std::optional(rank.capacity_bytes));
    json.field("shards", rank.shards.size()).end();
  }
  json.end();
}

void write_placement(const TablePlacement& placed, JsonWriter& json) {
  json.field("sharding_type", placed.sharding_type).key("ranks").begin_array();
  for (const Shard& shard : placed.shards) json.value(shard.rank);
  json.end();
}

void write_diff(const PlanBreakdown& plan, const PlanDiff& diff, JsonWriter& json) {
  json.key("against").begin_object().field("score_ms", diff.score_before_ms);
  json.field("loaded_bytes", diff.loaded_bytes).key("ranks").begin_array();
  for (const RankEstimate& rank : diff.ranks_before) {
    json.begin_object(JsonLayout::kOneLine)
        .field("time_ms", rank.time_ms)
        .field("bytes", rank.bytes)
        .end();
  }
  json.end().key("moved").begin_array();
  for (const TableMove& move : diff.moves) {
    json.begin_object(JsonLayout::kOneLine).field("name", plan.tables[move.table].name);
    write_placement(move.before, json);
    json.field("loaded_bytes", move.loaded_bytes).end();
  }
  json.end().end();
}

std::string format_json(const PlanBreakdown& plan, const PlanDiff* diff) {
  JsonWriter json;
  json.begin_object().field("version", kFormatVersion).field("cost_model", plan.cost_model);
  json.field("world_size", plan.topology.world_size).field("score_ms", plan.score_ms);
  if (plan.predicted_ms > 0) json.field("predicted_ms", plan.predicted_ms);
  json.field("slowest_rank", plan.slowest_rank()).field("bottleneck", describe_bottleneck(plan));
  write_ranks(plan, json);
  json.key("tables").begin_array();
  for (const TableBreakdown& table : plan.tables) {
    json.begin_object(JsonLayout::kOneLine).field("name", table.name);
    write_placement(table.placement, json);
    json.field("time_ms", table.time_ms).field("bytes", table.bytes);
    if (table.placement.spills()) {
      json.field("spilled_bytes", table.spilled_bytes).field("cache_bytes", table.cache_bytes);
      json.field("hit_rate", table.hit_rate);
    }
    json.end();
  }
  json.end();
  if (diff != nullptr) write_diff(plan, *diff, json);
  return json.end().finish();
}

class ExplainCommand final : public Command {
 public:
  void declare(FlagSet& flags) override {
    flags.add_text({"--plan", "FILE", "A plan, ours or TorchRec's. Default: plan automatically"},
                   plan_path_);
    flags.add_text({"--against", "FILE", "An earlier plan: show what moved since"}, against_path_);
    flags.add_text({"--html", "FILE", "Also write the report as one self-contained page"},
                   html_path_);
    shared_.declare(flags);
  }

  int run() override {
    if (html_path_) shared_.protect_inputs(*html_path_, {plan_path_, against_path_});
    const ShardingPlan supplied = plan_path_ ? read_plan(*plan_path_) : ShardingPlan{};
    const Config config = shared_.read_config(supplied);
    const PlanBreakdown plan = plan_path_ ? examine(config, supplied, *plan_path_)
                                          : examine(config, plan_automatically(config), "the plan");
    std::optional<PlanDiff> changes;
    if (against_path_) changes = diff_plans(examine_earlier(config, plan.topology), plan);
    const PlanDiff* diff = changes ? &*changes : nullptr;

    std::optional<OutputFile> page;
    if (html_path_) page.emplace(*html_path_).write(render_html(plan, diff));
    if (shared_.json) {
      print_result(format_json(plan, diff), html_path_);
    } else {
      print_result(
          changes ? summarize_plan(plan) + explain_diff(plan, *changes) : explain_plan(plan),
          html_path_);
    }
    if (!page) return kExitSuccess;
    page->commit();
    note("Wrote {}.\n", printable(*html_path_));
    return kExitSuccess;
  }

 private:
  ShardingPlan plan_automatically(const Config& config) const {
    PlanResult result =
        plan_model(config.model, shared_.planning_topology(config), shared_.planner);
    if (!result.plan) fail(ErrorKind::kNoPlan, "{}", describe_no_plan(result));
    return std::move(*result.plan);
  }

  PlanBreakdown examine(const Config& config, const ShardingPlan& plan,
                        const std::string& name) const {
    const Topology topology = topology_for_plan(config.topology, plan);
    const PlanReview review = review_plan(config.model, topology, plan, shared_.planner);
    if (!review.violations.empty()) refuse_plan(name, review);
    print_warnings(review.warnings);
    return break_down(config.model, topology, review.placement, shared_.planner.cost_model);
  }

  // The earlier plan may have been made for other ranks and more memory.
  PlanBreakdown examine_earlier(Config config, const Topology& current) const {
    const ShardingPlan plan = read_plan(*against_path_);
    config.topology.memory_bytes.clear();
    config.topology.host_memory_bytes.reset();
    config.topology.world_size = 0;
    const int own_size = topology_for_plan(config.topology, plan).world_size;
    config.topology.world_size =
        plan.world_size != 0 ? own_size : std::max(own_size, current.world_size);
    return examine(config, plan, *against_path_);
  }

  SharedFlags shared_;
  std::optional<std::string> plan_path_;
  std::optional<std::string> against_path_;
  std::optional<std::string> html_path_;
};

}  // namespace

std::unique_ptr<Command> make_explain_command() { return std::make_unique<ExplainCommand>(); }

}  // namespace shardwright::cli
