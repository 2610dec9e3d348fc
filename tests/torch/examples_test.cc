// An example checks its own result, and says so by its exit code.

#include <cstdlib>

#include <gtest/gtest.h>

namespace {

TEST(ExamplesTest, Dlrm) { EXPECT_EQ(std::system("examples/dlrm"), 0); }

TEST(ExamplesTest, Ranking) { EXPECT_EQ(std::system("examples/ranking"), 0); }

}  // namespace
