#include <cstdlib>

#include <gtest/gtest.h>

#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

TEST(Released, TheProgramReadsTheReleasesFilesAndPrintsTheSame) {
  const ScratchFolder folder;
  const std::string command =
      "tests/released/program tests/released/files >" + (folder / "printed").string();
  ASSERT_EQ(std::system(command.c_str()), 0);
  EXPECT_EQ(contents_of(folder / "printed"), contents_of("tests/released/program.txt"));
}

}  // namespace
}  // namespace shardwright
