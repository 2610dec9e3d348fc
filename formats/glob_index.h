// Narrows thousands of shell globs down to the few that could match a name.
//
// A name can match a glob only if it contains every run of the glob's plain characters. So each
// glob is filed under one short piece of those: the piece that the fewest other globs have.

#pragma once

#include <cstddef>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace shardwright {

class GlobIndex {
 public:
  GlobIndex() = default;
  explicit GlobIndex(std::span<const std::string> globs);

  // Ascending indices. They include every glob that matches one of the texts, or a part of one.
  std::vector<size_t> candidates(std::initializer_list<std::string_view> texts) const;

 private:
  // A glob with no plain characters is under the empty piece.
  std::unordered_map<std::string, std::vector<size_t>> by_piece_;
  std::vector<size_t> piece_sizes_;
};

}  // namespace shardwright
