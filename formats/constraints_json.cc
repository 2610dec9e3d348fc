#include "shardwright/formats/constraints_json.h"

#include <fnmatch.h>

#include <algorithm>
#include <clocale>

#include "shardwright/core/limits.h"
#include "shardwright/core/text.h"
#include "shardwright/core/wrapped_names.h"
#include "shardwright/formats/plan_json.h"

namespace shardwright {
namespace {

constexpr size_t kExactFullName = SIZE_MAX;
constexpr size_t kExactName = SIZE_MAX - 1;

// A set in brackets counts as one.
size_t count_literals(std::string_view glob) {
  size_t count = 0;
  for (size_t i = 0; i < glob.size(); ++i) {
    const bool continues_character = (glob[i] & 0xc0) == 0x80;
    if (glob[i] != '*' && glob[i] != '?' && !continues_character) ++count;
    if (glob[i] == '[') i = std::min(glob.find(']', i + 2), glob.size());
  }
  return count;
}

// Names are UTF-8, whatever the program's locale is. Without that locale, the thread's own stays.
bool glob_matches(const std::string& glob, const std::string& name) {
  static auto* const utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  auto* const earlier = uselocale(utf8);
  const bool matches = fnmatch(glob.c_str(), name.c_str(), 0) == 0;
  uselocale(earlier);
  return matches;
}

}  // namespace

Constraints parse_constraints(const JsonValue& json) {
  json.check_keys({"sharding_types", "ranks", "min_partition", "colocate"});
  Constraints constraints;
  if (const auto v = json.find("sharding_types")) {
    constraints.sharding_types = v->as_list(parse_sharding_type);
  }
  if (const auto v = json.find("ranks")) {
    constraints.ranks =
        v->as_list([](const JsonValue& rank) { return rank.as_int(0, kMaxWorldSize - 1); });
  }
  if (const auto v = json.find("min_partition")) {
    constraints.min_partition = v->as_int64(1, kMaxEmbeddingDim);
  }
  if (const auto v = json.find("colocate")) constraints.colocate = v->as_string();
  return constraints;
}

void write_constraints(JsonWriter& json, const Constraints& constraints) {
  json.begin_object(JsonLayout::kOneLine);
  json.optional_field("sharding_types", constraints.sharding_types);
  json.optional_field("ranks", constraints.ranks);
  json.optional_field("min_partition", constraints.min_partition);
  json.optional_field("colocate", constraints.colocate);
  json.end();
}

ConstraintPatterns::ConstraintPatterns(const std::optional<JsonValue>& json) {
  if (!json) return;
  std::vector<std::string> glob_texts;
  for (const JsonValue& member : json->named_members()) {
    if (!member.is_object()) {
      member.reject_as_not(
          "an object of constraints, under a table's name or a glob such as \"*\"");
    }
    const std::string text(member.key());
    by_text_[text] = patterns_.size();
    if (text.find_first_of("*?[") != std::string::npos) {
      globs_.push_back(patterns_.size());
      glob_texts.push_back(text);
    }
    patterns_.push_back({member, text, parse_constraints(member)});
  }
  index_ = GlobIndex(glob_texts);
}

std::vector<ConstraintPatterns::Match> ConstraintPatterns::find_matches(
    const std::string& module_path, const std::string& name) {
  std::vector<Match> matches;
  const auto add = [&](size_t index, size_t specificity) {
    patterns_[index].used = true;
    matches.push_back({&patterns_[index], specificity});
  };
  const std::string full_name = module_path + "/" + name;
  const std::string unwrapped = without_wrappers(module_path, Wrappers::kCertain) + "/" + name;
  const std::string& stated = by_text_.contains(full_name) ? full_name : unwrapped;
  if (by_text_.contains(stated)) add(by_text_[stated], kExactFullName);
  if (by_text_.contains(name)) add(by_text_[name], kExactName);
  for (const size_t candidate : index_.candidates({full_name, unwrapped})) {
    const size_t index = globs_[candidate];
    const std::string& glob = patterns_[index].text;
    if (glob_matches(glob, name) ||
        (glob.find('/') != std::string::npos &&
         (glob_matches(glob, full_name) || glob_matches(glob, unwrapped)))) {
      add(index, count_literals(glob));
    }
  }
  std::ranges::stable_sort(matches, std::greater(), &Match::specificity);
  return matches;
}

void ConstraintPatterns::apply(const std::string& module_path, TableConfig& table) {
  if (patterns_.empty()) return;
  const std::vector<Match> matches = find_matches(module_path, table.name);
  const auto inherit = [&](std::string_view key, auto field) {
    if (table.constraints.*field) return;
    const Match* source = nullptr;
    for (const Match& match : matches) {
      const auto& value = match.pattern->constraints.*field;
      if (!value) continue;
      if (source == nullptr) {
        source = &match;
        table.constraints.*field = value;
      } else if (match.specificity == source->specificity && value != table.constraints.*field) {
        match.pattern->json.reject(
            "this and the equally specific {} give table {} different {}; make one more specific",
            in_quotes(source->pattern->text), in_quotes(table.name), key);
      }
    }
  };
  inherit("sharding_types", &Constraints::sharding_types);
  inherit("ranks", &Constraints::ranks);
  inherit("min_partition", &Constraints::min_partition);
  inherit("colocate", &Constraints::colocate);
}

void ConstraintPatterns::check_all_used(const Model& model) const {
  const auto unused = std::ranges::find(patterns_, false, &Pattern::used);
  if (unused == patterns_.end()) return;
  std::vector<std::string_view> names;
  for (const TableRef table : list_tables(model)) names.push_back(table.config->name);
  unused->json.reject("{} matches no table; the nearest name is {}", in_quotes(unused->text),
                      in_quotes(nearest_word(unused->text, names)));
}

}  // namespace shardwright
