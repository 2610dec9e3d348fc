// Configs, plans and their reports.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <tuple>
#include <vector>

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

PlannerOptions options_from(const std::string& text) {
  const JsonValue json = parse_json(text, "options");
  PlannerOptions options;
  if (const auto v = json.find("cost_model")) options.cost_model = v->as_enum<CostModelKind>();
  if (const auto v = json.find("effort")) options.effort = v->as_double();
  if (const auto v = json.find("torchrec_compatible")) options.torchrec_compatible = v->as_bool();
  if (const auto v = json.find("pinned")) options.pinned = parse_plan(*v);
  return options;
}

std::string config_text(const Config& config) {
  return format_config(config.model, config.topology);
}

// The plan, its certificate and any warnings.
std::tuple<std::string, std::string, Lines> find_plan(const std::string& config_json,
                                                      const std::string& options_json) {
  const Config config = config_from(config_json);
  const PlannerOptions options = options_from(options_json);
  const Topology topology =
      topology_for_plan(config.topology, options.pinned.value_or(ShardingPlan{}));
  const PlanResult result = plan_model(config.model, topology, options);
  if (!result.plan) fail(ErrorKind::kNoPlan, "{}", describe_no_plan(result));
  return {format_plan(*result.plan, topology), describe_certificate(result), result.warnings};
}

// A plan that has passed the validator.
class CheckedPlan {
 public:
  CheckedPlan(const std::string& config_json, const std::string& plan_json,
              const std::string& options_json)
      : config_(config_from(config_json)), options_(options_from(options_json)) {
    const ShardingPlan plan = plan_from(plan_json);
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
};

}  // namespace

void bind_planning(nb::module_& module) {
  module.def(
      "read_config", [](const Path& path) { return config_text(read_config(path)); }, WithoutGil());
  module.def(
      "complete_config", [](const std::string& text) { return config_text(config_from(text)); },
      WithoutGil());
  module.def(
      "read_topology",
      [](const Path& path, const std::string& base) {
        return format_topology(read_topology(path, parse_topology(parse_json(base, "topology"))));
      },
      WithoutGil());
  module.def(
      "read_plan", [](const Path& path) { return format_plan(read_plan(path), {}); }, WithoutGil());
  module.def(
      "normalize_plan", [](const std::string& text) { return format_plan(plan_from(text), {}); },
      WithoutGil());
  module.def(
      "write_text", [](const Path& path, const std::string& text) { write_text_file(path, text); },
      WithoutGil());
  module.def("find_plan", find_plan, WithoutGil());
  nb::class_<CheckedPlan>(module, "CheckedPlan")
      .def(nb::init<const std::string&, const std::string&, const std::string&>(), WithoutGil())
      .def("json", &CheckedPlan::json, WithoutGil())
      .def("warnings", &CheckedPlan::warnings)
      .def("text", &CheckedPlan::text, WithoutGil())
      .def("html", &CheckedPlan::html, WithoutGil());
}

}  // namespace shardwright::python
