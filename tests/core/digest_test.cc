#include "shardwright/core/digest.h"

#include <array>
#include <unordered_set>

#include <gtest/gtest.h>

namespace shardwright {
namespace {

// A group takes two updates with one digest for the same update.
TEST(Digest, NoTwoFlippedBitsCancel) {
  std::unordered_set<uint64_t> of_bytes;
  std::unordered_set<uint64_t> of_numbers;
  size_t pairs = 0;
  for (int first = 0; first < 128; ++first) {
    for (int second = first; second < 128; ++second, ++pairs) {
      std::array<uint64_t, 2> words = {5, 7};
      for (const int bit : std::unordered_set{first, second})
        words[bit / 64] ^= uint64_t{1} << bit % 64;
      of_bytes.insert(Digest().add(std::as_bytes(std::span(words))).value());
      of_numbers.insert(Digest().add(words[0]).add(words[1]).value());
    }
  }
  EXPECT_EQ(of_bytes.size(), pairs);
  EXPECT_EQ(of_numbers.size(), pairs);
}

}  // namespace
}  // namespace shardwright
