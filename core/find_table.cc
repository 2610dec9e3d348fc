#include "shardwright/core/find_table.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "shardwright/core/error.h"
#include "shardwright/core/wrapped_names.h"

namespace shardwright {

size_t find_table(std::span<const TableRef> tables, std::string_view name) {
  // By full name, by short name, and by full name but for wrappers.
  std::array<std::vector<size_t>, 3> matches;
  for (size_t t = 0; t < tables.size(); ++t) {
    const std::string& own = tables[t].config->name;
    if (!name.ends_with(own)) continue;
    const std::string_view before = name.substr(0, name.size() - own.size());
    if (before.empty()) matches[1].push_back(t);
    if (!before.ends_with('/')) continue;
    const std::string_view path = before.substr(0, before.size() - 1);
    if (path == tables[t].module->path) matches[0].push_back(t);
    if (without_wrappers(path) == without_wrappers(tables[t].module->path)) matches[2].push_back(t);
  }
  const auto* found = std::ranges::find_if_not(matches, &std::vector<size_t>::empty);
  if (found == matches.end()) {
    std::vector<std::string_view> known;
    for (const TableRef table : tables) known.emplace_back(table.config->name);
    refuse("the model has no table {}; the nearest is {}", in_quotes(name),
           in_quotes(nearest_word(name, known)));
  }
  if (found->size() == 1) return found->front();
  refuse("several modules have a table {}; use a full name, such as {}", in_quotes(name),
         in_quotes(tables[found->front()].full_name()));
}

}  // namespace shardwright
