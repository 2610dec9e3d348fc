// What ptxas says of the kernels that nvcc has just built.

#include <fstream>
#include <map>
#include <regex>
#include <sstream>
#include <string>

#include <gtest/gtest.h>

namespace shardwright {
namespace {

TEST(Registers, ASpecialisedLookupTakesAtMost64OnAnH100AndSpillsNone) {
  std::stringstream report;
  report << std::ifstream("quant/cuda/launch_resources.txt").rdbuf();
  const std::string text = report.str();
  const std::regex entry(
      R"(entry function '\w*?(PlainBags|OneIdBags|LongBags|SmallCall)\w*' for 'sm_90'\n.*\n)"
      R"(\s*(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads\n)"
      R"(.*Used (\d+) registers)");
  std::map<std::string, int> compiled;
  for (std::sregex_iterator match(text.begin(), text.end(), entry), end; match != end; ++match) {
    SCOPED_TRACE(match->str());
    ++compiled[match->str(1)];
    for (const int bytes : {2, 3, 4}) EXPECT_EQ(match->str(bytes), "0");
    EXPECT_LE(std::stoi(match->str(5)), 64);
  }
  const std::map<std::string, int> expected = {
      {"LongBags", 1}, {"OneIdBags", 4}, {"PlainBags", 4}, {"SmallCall", 2}};
  EXPECT_EQ(compiled, expected);
}

}  // namespace
}  // namespace shardwright
