#include <fmt/format.h>

#include "shardwright/cli/command.h"
#include "shardwright/cli/console.h"
#include "shardwright/cli/plan_review.h"
#include "shardwright/formats/output_file.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/planner/planner.h"
#include "shardwright/planner/report/text_report.h"

namespace shardwright::cli {
namespace {

void write_diagnosis(const Model& model, const Diagnosis& diagnosis, JsonWriter& json) {
  const std::vector<TableRef> tables = list_tables(model);
  json.field("cause", diagnosis.cause).field("shortfall_bytes", diagnosis.shortfall_bytes);
  json.key("remedies").begin_array();
  for (const Remedy& remedy : diagnosis.remedies) {
    json.begin_object(JsonLayout::kOneLine).field("kind", remedy.kind).field("text", remedy.text);
    if (remedy.kind == RemedyKind::kMemory) json.field("added_bytes", remedy.amount);
    if (remedy.kind == RemedyKind::kWorldSize) json.field("world_size", remedy.amount);
    json.key("tables").begin_array();
    for (const size_t t : remedy.tables) {
      json.begin_object()
          .field("module", tables[t].module->path)
          .field("name", tables[t].config->name)
          .end();
    }
    json.end().end();
  }
  json.end();
}

class PlanCommand final : public Command {
 public:
  void declare(FlagSet& flags) override {
    flags.add_text({"-o,--output", "FILE", "Where the plan goes. Default: standard output"},
                   output_);
    flags.add({"--from", "PLAN", "The plan in use: move as few of its bytes as possible"},
              [this](const std::string& path) { shared_.planner.previous = read_plan(path); });
    flags.add_switch("--min-world-size", min_world_size_, "Plan on as few ranks as possible");
    shared_.declare(flags);
  }

  int run() override {
    if (min_world_size_ && shared_.world_size) {
      refuse("--min-world-size chooses the world size, so it cannot go with --world-size");
    }
    const Config config = shared_.read_config(shared_.planner.previous.value_or(ShardingPlan{}));
    std::optional<OutputFile> file;
    if (output_) {
      shared_.protect_inputs(*output_);
      file.emplace(*output_);
    }
    const FewestRanks planned = plan(config);
    const PlanResult& result = planned.result;
    // Without -o, standard output is the plan's.
    const bool as_json = shared_.json && (output_ || !result.plan);
    const std::string text = result.plan ? format_plan(*result.plan, planned.topology) : "";
    if (file) file->write(text);
    if (as_json) print_json(config.model, planned);
    if (!result.plan)
      fail(ErrorKind::kNoPlan, "{}{}", describe_no_plan(result), world_size_note(planned));
    file ? file->commit() : print_result(text);
    if (!as_json) print_summary(config.model, planned);
    print_warnings(result.warnings);
    return kExitSuccess;
  }

 private:
  FewestRanks plan(const Config& config) const {
    if (min_world_size_)
      return plan_on_fewest_ranks(config.model, config.topology, shared_.planner);
    const Topology topology = shared_.planning_topology(config);
    return {topology, 1, plan_model(config.model, topology, shared_.planner)};
  }

  std::optional<int> ranks_worth_using(const Model& model, const FewestRanks& planned) const {
    return count_ranks_worth_using(model, planned.topology, shared_.planner, planned.result);
  }

  std::string world_size_note(const FewestRanks& planned) const {
    if (!min_world_size_) return "";
    return fmt::format("\n  That is on {}. No larger world size that was tried gave a plan either.",
                       counted(planned.topology.world_size, "rank"));
  }

  void print_summary(const Model& model, const FewestRanks& planned) const {
    const PlanResult& result = planned.result;
    const Placement placement =
        review_plan(model, planned.topology, *result.plan, shared_.planner).placement;
    note(
        "{}{}{}{}",
        summarize_plan(break_down(model, planned.topology, placement, shared_.planner.cost_model)),
        describe_certificate(result), describe_trade_off(result),
        describe_ranks_worth_using(ranks_worth_using(model, planned), planned.topology.world_size));
    if (!min_world_size_) return;
    note("World size  {} is the fewest ranks that gave a plan; the proven minimum is {}.\n",
         planned.topology.world_size, planned.proven_minimum);
  }

  void print_json(const Model& model, const FewestRanks& planned) const {
    const PlanResult& result = planned.result;
    JsonWriter json;
    json.begin_object().field("version", kFormatVersion).field("verdict", result.verdict);
    json.field("cost_model", shared_.planner.cost_model)
        .field("world_size", planned.topology.world_size);
    if (min_world_size_) json.field("proven_min_world_size", planned.proven_minimum);
    json.field("options_covered", result.options_covered).field("warnings", result.warnings);
    if (result.plan) {
      const PlanEstimate& estimate = *result.plan->estimate;
      json.field("lower_bound_ms", estimate.lower_bound_ms).field("gap", certified_gap(estimate));
      json.field("tolerance", shared_.planner.effective_tolerance());
      json.field("best_score_ms", result.best_score_ms).field("score_lost", score_lost(result));
      json.optional_field("ranks_worth_using", ranks_worth_using(model, planned));
      if (const std::optional<Movement>& moved = result.movement) {
        json.field("moved_bytes", moved->bytes).field("moved_tables", moved->tables);
        json.field("kept_bytes", moved->kept_bytes);
      }
      write_estimate(estimate, planned.topology, json);
    } else {
      write_diagnosis(model, result.diagnosis, json);
    }
    print_result(json.end().finish(), output_);
  }

  SharedFlags shared_;
  std::optional<std::string> output_;
  bool min_world_size_ = false;
};

}  // namespace

std::unique_ptr<Command> make_plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace shardwright::cli
