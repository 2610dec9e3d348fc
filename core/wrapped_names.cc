#include "shardwright/core/wrapped_names.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <unordered_set>
#include <vector>

#include "shardwright/core/error.h"
#include "shardwright/core/text.h"

namespace shardwright {
namespace {

using Names = std::unordered_set<std::string_view>;

constexpr std::array<std::string_view, 6> kCertainParts = {
    "_orig_mod",           "_fsdp_wrapped_module", "_checkpoint_wrapped_module",
    "_dmp_wrapped_module", "_forward_module",      "_original_module"};

// What follows one of these names a table or a feature, whatever it is.
constexpr std::array<std::string_view, 3> kHolders = {"embedding_bags", "embeddings",
                                                      "position_weights"};

// By unwrapped name, those of `names` that `others` lacks.
auto group_unmatched(std::span<const std::string> names, const Names& others) {
  std::unordered_map<std::string, std::vector<std::string_view>> groups;
  Names seen;
  for (const std::string& name : names) {
    if (others.contains(name) || !seen.insert(name).second) continue;
    groups[without_wrappers(name)].push_back(name);
  }
  return groups;
}

}  // namespace

std::string without_wrappers(std::string_view name, Wrappers which) {
  std::string kept;
  std::string_view before;
  for (const auto range : std::views::split(name, '.')) {
    const std::string_view part(range.begin(), range.end());
    if (std::ranges::count(kCertainParts, part) > 0) continue;
    const bool may_wrap = (part == "module" || part == "model") && which == Wrappers::kAll;
    if (may_wrap && std::ranges::count(kHolders, before) == 0) continue;
    kept.append(part).push_back('.');
    before = part;
  }
  if (!kept.empty()) kept.pop_back();
  return kept;
}

std::unordered_map<std::string, std::string> match_wrapped_names(
    std::span<const std::string> wanted, std::span<const std::string> given) {
  const auto missing = group_unmatched(wanted, Names(given.begin(), given.end()));
  if (missing.empty()) return {};
  const auto spare = group_unmatched(given, Names(wanted.begin(), wanted.end()));
  std::unordered_map<std::string, std::string> matches;
  for (const auto& [unwrapped, names] : missing) {
    const auto found = spare.find(unwrapped);
    if (found == spare.end()) continue;
    const std::vector<std::string_view>& choices = found->second;
    if (choices.size() > 1) {
      refuse("{} could be {} or {}, which differ only in the names of wrappers; keep one",
             in_quotes(names[0]), in_quotes(choices[0]), in_quotes(choices[1]));
    }
    if (names.size() > 1) {
      refuse("{} could be {} or {}, which differ only in the names of wrappers; name it in full",
             in_quotes(choices[0]), in_quotes(names[0]), in_quotes(names[1]));
    }
    matches.emplace(names[0], choices[0]);
  }
  return matches;
}

}  // namespace shardwright
