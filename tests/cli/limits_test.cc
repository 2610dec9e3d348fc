// Input past a limit is refused by name, within memory that could not hold what it describes.

#include "shardwright/core/limits.h"

#include <filesystem>

#include <gtest/gtest.h>

#include "shardwright/tests/support/command_line.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

class Limits : public testing::Test {
 protected:
  static void expect_refused(const std::vector<std::string>& command, const std::string& limit,
                             int exit_code = 2) {
    const CommandResult result =
        run_shardwright(command, {.address_space_bytes = int64_t{96} << 20});
    EXPECT_EQ(result.exit_code, exit_code) << result.err;
    EXPECT_MENTIONS(result.err, limit);
  }

  std::string config(const std::string& tables, const std::string& more = "") const {
    return folder.write("config", "{" + more + R"("tables": [)" + tables + "]}");
  }

  static std::string table(const std::string& name, const std::string& count = "1",
                           const std::string& rows = "1", const std::string& dim = "1") {
    return R"({"name": ")" + name + R"(", "count": )" + count + R"(, "num_embeddings": )" + rows +
           R"(, "embedding_dim": )" + dim + "},";
  }

  // It takes no room on disk.
  std::string sparse_file(const std::string& name, const std::string& start, int64_t bytes) const {
    std::filesystem::resize_file(folder.write(name, start), bytes);
    return folder / name;
  }

  // Each way in which a JSON file is read.
  void expect_json_refused(const std::string& file, const std::string& limit) const {
    const std::string valid = config(table("t"));
    expect_refused({"plan", file}, limit);
    expect_refused({"plan", valid, "--topology", file}, limit);
    expect_refused({"check", valid, "--plan", file}, limit);
    expect_refused({"verify", valid, "--input", file}, limit);
    expect_refused({"verify", valid, "--weights", file}, limit);
  }

  const ScratchFolder folder;
};

TEST_F(Limits, JsonSize) {
  expect_json_refused(sparse_file("a.safetensors.index.json", "{", kMaxJsonBytes + 1),
                      "limit of 256.00 MiB");
}

TEST_F(Limits, JsonNesting) {
  expect_json_refused(folder.write("a.safetensors.index.json", std::string(1'000'000, '[')),
                      "limit of 64");
}

TEST_F(Limits, SafetensorsHeader) {
  const int64_t length = kMaxSafetensorsHeaderBytes + 1;
  const std::string file =
      sparse_file("a", std::string(reinterpret_cast<const char*>(&length), 8) + "{", 2 * length);
  expect_refused({"plan", file}, "the limit is 100000000");
  expect_refused({"verify", config(table("t")), "--input", file}, "the limit is 100000000");
}

TEST_F(Limits, Tables) {
  expect_refused({"plan", config(table("a", "1e18"))}, "limit of 1000000 tables");
  expect_refused({"plan", config(table("a", "1e6") + table("b"))}, "limit of 1000000 tables");
  const std::string module = R"(", "tables": [)" + table("a", "6e5") + "]}";
  expect_refused({"plan", folder.write("two", R"({"modules": [{"path": "a)" + module +
                                                  R"(, {"path": "b)" + module + "]}")},
                 "limit of 1000000 tables");
}

TEST_F(Limits, Ranks) {
  expect_refused({"plan", config(table("t"), R"("topology": {"world_size": 65537},)")},
                 "1 to 65536");
  expect_refused({"plan", config(table("t")), "--world-size", "65537"}, "1 to 65536");
  std::string sizes;
  for (int rank = 0; rank <= kMaxWorldSize; ++rank) sizes += "1,";
  expect_refused({"plan", config(table("t"), R"("topology": {"memory": [)" + sizes + "]},")},
                 "1 to 65536");
  const std::string plan = folder.write(
      "plan", R"({"plan": {"ebc": {"t_0": {"sharding_type": "table_wise", "ranks": [65536]}}}})");
  expect_refused({"check", config(table("t")), "--plan", plan}, "0 to 65535");
}

TEST_F(Limits, ShardsOfAPlan) {
  std::string tables;
  for (int t = 0; t < 1000; ++t)
    tables += R"("t_)" + std::to_string(t) + R"(": {"sharding_type": "replicated"},)";
  const std::string plan =
      folder.write("plan", R"({"world_size": 65536, "plan": {"ebc": {)" + tables + "}}}");
  expect_refused({"check", config(table("t", "1000")), "--plan", plan}, "the limit is 16777216");
}

TEST_F(Limits, SizesOfATableAndABatch) {
  expect_refused({"verify", config(table("t", "1", "1", "65537"))}, "1 to 65536");
  expect_refused({"verify", config(table("t", "1", "1e18", "64"))}, "limit of 2^60 bytes");
  expect_refused({"verify", config(table("t")), "--batch-size", "2147483648"}, "1 to 2147483647");
}

TEST_F(Limits, AModelThatExceedsTheMachine) {
  expect_refused({"verify", config(table("t", "1", "1e15", "64")), "--threads", "1"},
                 "but this machine has", 1);
}

}  // namespace
}  // namespace shardwright
