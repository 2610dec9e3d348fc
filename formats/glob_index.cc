#include "shardwright/formats/glob_index.h"

#include <algorithm>
#include <set>

namespace shardwright {
namespace {

constexpr size_t kLongestPieceBytes = 12;

// Where the set that opens at `start` surely has ended. "[]]", "[!]]", "[\]]" and "[[:digit:]]"
// go on past their first ']'.
size_t end_of_set(std::string_view glob, size_t start) {
  const size_t end = glob.find(']', start);
  if (end == std::string_view::npos) return glob.size();
  const std::string_view inside = glob.substr(start + 1, end - start - 1);
  const bool is_plain = !inside.empty() && inside != "!" && inside != "^" &&
                        inside.find_first_of("[\\") == std::string_view::npos;
  return (is_plain ? end : glob.rfind(']')) + 1;
}

std::vector<std::string_view> pieces_of(std::string_view glob) {
  std::vector<std::string_view> pieces;
  for (size_t start = 0; start < glob.size();) {
    const size_t end = std::min(glob.find_first_of("*?[\\", start), glob.size());
    const size_t size = std::min(end - start, kLongestPieceBytes);
    for (size_t at = start; size > 0 && at + size <= end; ++at)
      pieces.push_back(glob.substr(at, size));
    if (end == glob.size()) break;
    start = glob[end] == '[' ? end_of_set(glob, end) : end + (glob[end] == '\\' ? 2 : 1);
  }
  return pieces;
}

}  // namespace

GlobIndex::GlobIndex(std::span<const std::string> globs) {
  std::unordered_map<std::string_view, size_t> counts;
  for (const std::string& glob : globs) {
    for (const std::string_view piece : pieces_of(glob)) ++counts[piece];
  }
  std::set<size_t> sizes;
  for (size_t index = 0; index < globs.size(); ++index) {
    std::string_view rarest;
    for (const std::string_view piece : pieces_of(globs[index])) {
      if (rarest.empty() ||
          std::pair(counts[piece], rarest.size()) < std::pair(counts[rarest], piece.size()))
        rarest = piece;
    }
    by_piece_[std::string(rarest)].push_back(index);
    sizes.insert(rarest.size());
  }
  piece_sizes_.assign(sizes.begin(), sizes.end());
}

std::vector<size_t> GlobIndex::candidates(std::initializer_list<std::string_view> texts) const {
  std::set<const std::vector<size_t>*> lists;
  for (const std::string_view text : texts) {
    for (const size_t size : piece_sizes_) {
      for (size_t at = 0; at + size <= text.size() && (size > 0 || at == 0); ++at) {
        const auto found = by_piece_.find(std::string(text.substr(at, size)));
        if (found != by_piece_.end()) lists.insert(&found->second);
      }
    }
  }
  std::vector<size_t> indices;
  for (const std::vector<size_t>* list : lists)
    indices.insert(indices.end(), list->begin(), list->end());
  std::ranges::sort(indices);
  return indices;
}

}  // namespace shardwright
