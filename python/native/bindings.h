// The extension shardwright._native; python/shardwright/_native.pyi lists what it holds. Configs,
// topologies and plans cross as the text of their files, and tensors by DLPack. Whatever can take
// long runs without the GIL.

#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>

#include "shardwright/formats/config_json.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/planner/planner_options.h"
#include "shardwright/python/native/python_calls.h"

namespace shardwright::python {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<ReleasedGil>;

inline Config config_from(const std::string& text) {
  return parse_config(parse_json(text, "config"));
}

inline ShardingPlan plan_from(const std::string& text) {
  return parse_plan(parse_json(text, "plan"));
}

PlannerOptions options_from(const std::string& text);

void bind_calls(nb::module_& module);
void bind_names(nb::module_& module);
void bind_planning(nb::module_& module);
void bind_capacity(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_keyed_lookup(nb::module_& module);
void bind_live_model(nb::module_& module);
void bind_checkpoints(nb::module_& module);
void bind_packages(nb::module_& module);
void bind_profiling(nb::module_& module);
void bind_processes(nb::module_& module);

}  // namespace shardwright::python
