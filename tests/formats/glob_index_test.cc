#include "shardwright/formats/glob_index.h"

#include <fnmatch.h>

#include <algorithm>

#include <gtest/gtest.h>

#include "shardwright/core/random.h"

namespace shardwright {
namespace {

std::string random_text(Random& random, const std::vector<std::string>& parts, int64_t most) {
  std::string text;
  for (int64_t n = random.between(1, most); n > 0; --n)
    text += parts[random.between(0, std::ssize(parts) - 1)];
  return text;
}

TEST(GlobIndex, NeverLeavesOutAGlobThatMatches) {
  Random random(1);
  std::vector<std::string> globs(3000);
  for (std::string& glob : globs) {
    glob = random_text(
        random, {"a", "b", "a", "*", "*", "?", "[", "]", "!", "\\", "[ab]", "[[:alpha:]]", "[]a]"},
        6);
  }
  const GlobIndex index(globs);
  int matches = 0;
  for (int n = 0; n < 300; ++n) {
    const std::string name = random_text(random, {"a", "b", "a", "b", "[", "]", "!", "*", "\\"}, 5);
    const std::vector<size_t> candidates = index.candidates({name});
    for (size_t g = 0; g < globs.size(); ++g) {
      if (fnmatch(globs[g].c_str(), name.c_str(), 0) != 0) continue;
      ++matches;
      ASSERT_TRUE(std::ranges::binary_search(candidates, g)) << globs[g] << " on " << name;
    }
  }
  EXPECT_GT(matches, 10'000);
}

TEST(GlobIndex, GivesFewCandidatesForGeneratedGlobs) {
  const std::string stem = "a_long_prefix_that_all_tables_share_";
  for (const auto& [before, after] : std::vector<std::pair<std::string, std::string>>{
           {stem, "_*"}, {"*_", "_emb"}, {"[a-c]*_", "_??[b]"}}) {
    std::vector<std::string> globs(5000, before);
    for (size_t g = 0; g < globs.size(); ++g) globs[g] += std::to_string(g) + after;
    const std::vector<size_t> candidates = GlobIndex(globs).candidates({stem + "1234_emb"});
    EXPECT_EQ(std::ranges::count(candidates, 1234), 1);
    EXPECT_LE(candidates.size(), 5) << before;
  }
}

}  // namespace
}  // namespace shardwright
