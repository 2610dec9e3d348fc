#include <fmt/format.h>

#include "shardwright/cli/command.h"
#include "shardwright/cli/plan_review.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/planner/report/text_report.h"

namespace shardwright::cli {
namespace {

class CheckCommand final : public Command {
 public:
  void declare(FlagSet& flags) override {
    flags.add_text({"--plan", "FILE", "A plan: ours, TorchRec's or hand-written", true},
                   plan_path_);
    shared_.declare(flags);
  }

  int run() override {
    const ShardingPlan plan = read_plan(plan_path_);
    const Config config = shared_.read_config(plan);
    const Topology topology = topology_for_plan(config.topology, plan);
    const PlanReview review = review_plan(config.model, topology, plan, shared_.planner);
    if (shared_.json) print_json(review, topology);
    print_warnings(review.warnings);
    if (!review.violations.empty()) refuse_plan(plan_path_, review);
    if (!shared_.json) {
      fmt::print("{} is valid.\n{}", printable(plan_path_),
                 summarize_plan(break_down(config.model, topology, review.placement,
                                           shared_.planner.cost_model)));
    }
    return kExitSuccess;
  }

 private:
  void print_json(const PlanReview& review, const Topology& topology) const {
    JsonWriter json;
    json.begin_object().field("version", kFormatVersion).field("valid", review.violations.empty());
    json.field("cost_model", shared_.planner.cost_model).field("world_size", topology.world_size);
    json.key("violations").begin_array();
    for (const std::string& violation : review.violations) json.value(violation);
    json.end().field("warnings", review.warnings);
    if (review.violations.empty()) write_estimate(review.estimate, topology, json);
    fmt::print("{}", json.end().finish());
  }

  SharedFlags shared_;
  std::string plan_path_;
};

}  // namespace

std::unique_ptr<Command> make_check_command() { return std::make_unique<CheckCommand>(); }

}  // namespace shardwright::cli
