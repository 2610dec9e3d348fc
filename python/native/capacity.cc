// Sizing a fleet.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <tuple>

#include "shardwright/python/native/bindings.h"
#include "shardwright/server/capacity/capacity_report.h"

namespace shardwright::python {
namespace {

// The plan, and the report as JSON, as text and as a page.
std::tuple<std::string, std::string, std::string, std::string> find_capacity(
    const std::string& config_json, const std::string& options_json,
    const std::optional<std::string>& package) {
  const Config config = config_from(config_json);
  const JsonValue json = parse_json(options_json, "options");
  server::CapacityQuestion question{json.at("qps").as_double(), json.at("p99_ms").as_double(),
                                    json.at("cores").as_int(), json.at("spare_replicas").as_int()};
  if (const auto v = json.find("world_size")) question.world_size = v->as_int(1);
  std::optional<double> dense_ms;
  if (const auto v = json.find("dense_ms")) dense_ms = v->as_double();
  question.dense = server::dense_cost(package, config.model, dense_ms);
  const server::Capacity capacity =
      plan_capacity(config.model, config.topology, options_from(options_json), question);
  return {format_plan(capacity.plan, *capacity.plan.topology), capacity_json(capacity),
          summarize_capacity(capacity), capacity_html(capacity)};
}

}  // namespace

void bind_capacity(nb::module_& module) {
  module.def("find_capacity", find_capacity, nb::arg(), nb::arg(), nb::arg().none(), WithoutGil());
}

}  // namespace shardwright::python
