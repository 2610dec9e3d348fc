// Configs, plans and their reports.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <tuple>
#include <vector>

#include "shardwright/comm/rendezvous.h"
#include "shardwright/formats/output_file.h"
#include "shardwright/formats/topology_json.h"
#include "shardwright/planner/planner.h"
#include "shardwright/planner/report/html_report.h"
#include "shardwright/planner/report/text_report.h"
#include "shardwright/planner/review.h"
#include "shardwright/python/native/bindings.h"

namespace shardwright::python {
namespace {

using Path = std::filesystem::path;
using Lines = std::vector<std::string>;

using Defaults = std::optional<std::string>;  // A plan.

ShardingPlan defaults_from(const Defaults& plan) {
  return plan ? plan_from(*plan) : ShardingPlan{};
}

std::string config_text(const Config& config) {
  return format_config(config.model, config.topology);
}

// The plan, its certificate, any warnings, the bytes moved and the best score.
std::tuple<std::string, std::string, Lines, std::optional<int64_t>, double> find_plan(
    const std::string& config_json, const std::string& options_json) {
  const Config config = config_from(config_json);
  const PlannerOptions options = options_from(options_json);
  const Topology topology = topology_for_options(config.topology, options);
  const PlanResult result = plan_model(config.model, topology, options);
  if (!result.plan) fail(ErrorKind::kNoPlan, "{}", describe_no_plan(result));
  return {format_plan(*result.plan, topology),
          describe_certificate(result) + describe_trade_off(result), result.warnings,
          result.movement ? std::optional(result.movement->bytes) : std::nullopt,
          result.best_score_ms};
}

std::string ranks_worth_using(const std::string& config_json, const std::string& plan_json,
                              const std::string& options_json, double best_score_ms) {
  const Config config = config_from(config_json);
  const PlannerOptions options = options_from(options_json);
  PlanResult result{.plan = plan_from(plan_json), .best_score_ms = best_score_ms};
  const Topology topology = topology_for_plan(config.topology, *result.plan);
  result.plan->estimate = review_plan(config.model, topology, *result.plan, options).estimate;
  return describe_ranks_worth_using(
      count_ranks_worth_using(config.model, topology, options, result), topology.world_size);
}

std::string plan_text(const ShardingPlan& plan) {
  return format_plan(plan, plan.topology.value_or(Topology{}));
}

// A plan that has passed the validator.
class CheckedPlan {
 public:
  CheckedPlan(const std::string& config_json, const std::string& plan_json,
              const std::string& options_json)
      : config_(config_from(config_json)), options_(options_from(options_json)) {
    const ShardingPlan plan = plan_from(plan_json);
    fleet_ = plan.fleet;
    config_.topology = topology_for_plan(config_.topology, plan);
    review_ = review_plan(config_.model, config_.topology, plan, options_);
    if (review_.violations.empty()) return;
    std::string lines;
    for (const std::string& violation : review_.violations) lines += "\n  " + violation;
    refuse("the plan is invalid, with {}:{}", counted(std::ssize(review_.violations), "violation"),
           lines);
  }

  std::string json() const {
    ShardingPlan plan = to_plan(config_.model, config_.topology, review_.placement);
    plan.estimate = review_.estimate;
    plan.topology = recorded_topology(config_.topology);
    plan.batch_size = config_.model.batch_size;
    plan.fleet = fleet_;
    return format_plan(plan, config_.topology);
  }
  Lines warnings() const { return review_.warnings; }
  std::string text() const { return explain_plan(breakdown()); }
  std::string html() const { return render_html(breakdown()); }

 private:
  PlanBreakdown breakdown() const {
    return break_down(config_.model, config_.topology, review_.placement, options_.cost_model);
  }

  Config config_;
  PlannerOptions options_;
  PlanReview review_;
  std::optional<FleetSize> fleet_;
};

}  // namespace

PlannerOptions options_from(const std::string& text) {
  const JsonValue json = parse_json(text, "options");
  PlannerOptions options;
  if (const auto v = json.find("cost_model")) options.cost_model = v->as_enum<CostModelKind>();
  if (const auto v = json.find("effort")) options.effort = v->as_double();
  if (const auto v = json.find("torchrec_compatible")) options.torchrec_compatible = v->as_bool();
  if (const auto v = json.find("pinned")) options.pinned = parse_plan(*v);
  if (const auto v = json.find("tolerance")) options.tolerance = v->as_double();
  if (const auto v = json.find("previous")) options.previous = parse_plan(*v);
  return options;
}

void bind_planning(nb::module_& module) {
  module.def(
      "read_config",
      [](const Path& path, const Defaults& plan) {
        return config_text(read_config(path, defaults_from(plan)));
      },
      nb::arg(), nb::arg("plan") = nb::none(), WithoutGil());
  module.def(
      "complete_config",
      [](const std::string& text, const Defaults& plan) {
        return config_text(parse_config(parse_json(text, "config"), defaults_from(plan)));
      },
      nb::arg(), nb::arg("plan") = nb::none(), WithoutGil());
  module.def(
      "read_topology",
      [](const Path& path, const std::string& base) {
        return format_topology(read_topology(path, parse_topology(parse_json(base, "topology"))));
      },
      WithoutGil());
  module.def(
      "read_plan", [](const Path& path) { return plan_text(read_plan(path)); }, WithoutGil());
  module.def(
      "normalize_plan", [](const std::string& text) { return plan_text(plan_from(text)); },
      WithoutGil());
  module.def(
      "write_text", [](const Path& path, const std::string& text) { write_text_file(path, text); },
      WithoutGil());
  module.def(
      "drop_other_device",
      [](const std::string& text, const std::string& plan) {
        Config config = config_from(text);
        drop_other_device(plan_from(plan), config.topology);
        return config_text(config);
      },
      WithoutGil());
  module.def("launcher_ranks_on_host", launcher_ranks_on_host);
  module.def("ranks_worth_using", ranks_worth_using, WithoutGil());
  module.def("find_plan", find_plan, WithoutGil());
  nb::class_<CheckedPlan>(module, "CheckedPlan")
      .def(nb::init<const std::string&, const std::string&, const std::string&>(), WithoutGil())
      .def("json", &CheckedPlan::json, WithoutGil())
      .def("warnings", &CheckedPlan::warnings)
      .def("text", &CheckedPlan::text, WithoutGil())
      .def("html", &CheckedPlan::html, WithoutGil());
}

}  // namespace shardwright::python
