#pragma once

#include <initializer_list>
#include <string_view>

#include <gtest/gtest.h>

namespace shardwright {

// For EXPECT_TRUE: whether `text` contains every one of `fragments`.
inline testing::AssertionResult mentions_all(std::string_view text,
                                             std::initializer_list<std::string_view> fragments) {
  for (const std::string_view fragment : fragments) {
    if (text.find(fragment) != std::string_view::npos) continue;
    return testing::AssertionFailure() << '"' << fragment << "\" is not in:\n" << text;
  }
  return testing::AssertionSuccess();
}

}  // namespace shardwright
