#pragma once

#include <gtest/gtest.h>

// Expects that `text` contains `fragment`. Unlike HasSubstr(), it needs no gmock, which is slow to
// compile.
#define EXPECT_MENTIONS(text, fragment) \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, std::string(fragment), std::string(text))
