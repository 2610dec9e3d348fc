// The extension shardwright._native; python/shardwright/_native.pyi lists what it holds. Configs,
// topologies and plans cross as the text of their files, and tensors by DLPack. Whatever can take
// long runs without the GIL.

#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>

#include "shardwright/formats/config_json.h"
#include "shardwright/formats/plan_json.h"

namespace shardwright::python {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

inline Config config_from(const std::string& text) {
  return parse_config(parse_json(text, "config"));
}

inline ShardingPlan plan_from(const std::string& text) {
  return parse_plan(parse_json(text, "plan"));
}

// A ProgressCallback that lets Ctrl-C end a long load.
inline void check_signals(int64_t /*done*/, int64_t /*total*/) {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void bind_planning(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_live_model(nb::module_& module);
void bind_checkpoints(nb::module_& module);
void bind_processes(nb::module_& module);

}  // namespace shardwright::python
