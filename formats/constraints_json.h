// The constraints of a model config: a table's own, and those that the top level keys by glob.

#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/formats/glob_index.h"
#include "shardwright/formats/json.h"
#include "shardwright/formats/json_writer.h"

namespace shardwright {

Constraints parse_constraints(const JsonValue& json);
void write_constraints(JsonWriter& json, const Constraints& constraints);

// A pattern is a table's name or a shell glob for it; with a '/' it may also match
// "<module path>/<name>". Each field comes from the table itself, else from a pattern that is its
// exact name, else from the glob with the most characters that are not wildcards. The order of keys
// never matters, so two equally specific patterns that disagree are an error.
class ConstraintPatterns {
 public:
  explicit ConstraintPatterns(const std::optional<JsonValue>& json);

  // Fills in the constraints that `table` leaves unstated.
  void apply(const std::string& module_path, TableConfig& table);

  // Refuses a pattern that matched no table.
  void check_all_used(const Model& model) const;

 private:
  struct Pattern {
    JsonValue json;
    std::string text;
    Constraints constraints;
    bool used = false;
  };
  struct Match {
    const Pattern* pattern;
    size_t specificity;
  };

  std::vector<Match> find_matches(const std::string& module_path, const std::string& name);

  std::vector<Pattern> patterns_;
  std::unordered_map<std::string, size_t> by_text_;
  std::vector<size_t> globs_;  // Indices into `patterns_`, in the order of `index_`.
  GlobIndex index_;
};

}  // namespace shardwright
