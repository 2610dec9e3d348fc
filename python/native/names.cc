// The library's rules for the names of tables and their tensors.

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unordered_map.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <vector>

#include "shardwright/core/wrapped_names.h"
#include "shardwright/python/native/bindings.h"
#include "shardwright/quant/checkpoint_names.h"

namespace shardwright::python {
namespace {

using Names = std::vector<std::string>;

// For each table, the names that its rows may have, those of its remapping, and then those of each
// feature's position weights and each tensor of its id map. The first of each list is the one that
// is written.
std::vector<std::vector<Names>> tensor_names(const std::string& config_json) {
  const Config config = config_from(config_json);
  std::vector<std::vector<Names>> tables;
  for (const TableRef table : list_tables(config.model)) {
    std::vector<Names>& parts = tables.emplace_back(2);
    for (const std::string& name : table_tensor_names(table)) {
      parts[name.ends_with(kRemappingSuffix) ? 1 : 0].push_back(name);
    }
    for (size_t f = 0; f < table.config->feature_names.size(); ++f) {
      if (table.config->position_weight_count(f) == 0) continue;
      parts.push_back(position_weight_names(*table.module, table.config->feature_names[f]));
    }
    for (const std::string& name : id_map_tensor_names(table)) parts.push_back({name});
  }
  return tables;
}

}  // namespace

void bind_names(nb::module_& module) {
  module.def(
      "without_wrappers",
      [](std::string_view name, bool only_certain) {
        return without_wrappers(name, only_certain ? Wrappers::kCertain : Wrappers::kAll);
      },
      nb::arg("name"), nb::arg("only_certain") = false);
  module.def("match_wrapped_names", [](const Names& wanted, const Names& given) {
    return match_wrapped_names(wanted, given);
  });
  module.def("tensor_names", tensor_names, WithoutGil());
}

}  // namespace shardwright::python
