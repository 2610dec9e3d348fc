// `plan`, `check` and `explain`, through the real binary.

#include <filesystem>

#include <gtest/gtest.h>

#include "shardwright/formats/json.h"
#include "shardwright/tests/planner/mentions_all.h"
#include "shardwright/tests/support/command_line.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

using Arguments = std::vector<std::string>;

// Tables of 150 and 10 MB that must lie whole.
class PlanningCommands : public testing::Test {
 protected:
  CommandResult run(const std::string& command, const Arguments& flags) const {
    Arguments arguments = {command, config};
    arguments.insert(arguments.end(), flags.begin(), flags.end());
    return run_shardwright(arguments);
  }

  std::string placing(int big_rank, int small_rank) const {
    const auto on = [](int rank) {
      return R"({"sharding_type": "table_wise", "ranks": [)" + std::to_string(rank) + "]}";
    };
    return folder.write(
        "plan" + std::to_string(big_rank) + std::to_string(small_rank),
        R"({"plan": {"ebc": {"big": )" + on(big_rank) + R"(, "small": )" + on(small_rank) + "}}}");
  }

  static JsonValue json_of(const CommandResult& result) {
    return parse_json(result.out, result.err);
  }

  ScratchFolder folder;
  const std::string output = folder / "output";
  std::string config = folder.write(
      "config", R"({"constraints": {"*": {"sharding_types": ["table_wise"]}}, "tables": [
      {"name": "big", "num_embeddings": 2343750, "embedding_dim": 60},
      {"name": "small", "num_embeddings": 156250, "embedding_dim": 60}]})");
};

TEST_F(PlanningCommands, APlanPassesCheckWithTheSameScore) {
  config = "configs/mlperf_dlrm_v2.json";
  for (const std::string cost_model : {"inference", "torchrec"}) {
    Arguments flags = {"--world-size", "8",    "--memory",     "16GiB",
                       "--device",     "cuda", "--cost-model", cost_model};
    const CommandResult planned = run("plan", flags);
    ASSERT_EQ(planned.exit_code, 0) << planned.err;
    EXPECT_TRUE(mentions_all(planned.err, {"26 tables", "lower bound", "column_wise in"}));
    flags.insert(flags.end(), {"--plan", folder.write("plan", planned.out), "--json"});
    const JsonValue checked = json_of(run("check", flags));
    EXPECT_TRUE(checked.at("valid").as_bool());
    EXPECT_EQ(checked.at("score_ms").as_double(),
              json_of(planned).at("estimate").at("score_ms").as_double());
  }
}

TEST_F(PlanningCommands, SaysThatCapacityIsUnlimited) {
  const CommandResult result = run("plan", {"-o", output});
  EXPECT_EQ(result.out, "");
  EXPECT_TRUE(mentions_all(result.err, {"unlimited"}));
  EXPECT_EQ(read_json_file(output).at("world_size").as_int(), 1);
}

TEST_F(PlanningCommands, NoPlanExitsWithThreeAndLeavesFilesAlone) {
  const Arguments flags = {"--world-size", "2", "--memory", "100MB", "-o", output, "--json"};
  const CommandResult result = run("plan", flags);
  EXPECT_EQ(result.exit_code, 3);
  EXPECT_TRUE(mentions_all(result.err, {"'big'", "row_wise allowed"}));
  EXPECT_EQ(json_of(result).at("verdict").as_string(), "impossible");
  EXPECT_EQ(json_of(result).at("shortfall_bytes").as_int64(), 50'000'000);
  EXPECT_FALSE(std::filesystem::exists(output));
  folder.write("output", "earlier");
  EXPECT_EQ(run("plan", flags).exit_code, 3);
  EXPECT_EQ(contents_of(output), "earlier");
}

TEST_F(PlanningCommands, FindsTheFewestRanks) {
  const JsonValue report =
      json_of(run("plan", {"--min-world-size", "--memory", "155MB", "-o", output, "--json"}));
  EXPECT_EQ(report.at("world_size").as_int(), 2);
  EXPECT_EQ(report.at("proven_min_world_size").as_int(), 2);
  EXPECT_EQ(read_json_file(output).at("world_size").as_int(), 2);
}

TEST_F(PlanningCommands, KeepsAPin) {
  const std::string pin = folder.write(
      "pin", R"({"plan": {"ebc": {"small": {"sharding_type": "table_wise", "ranks": [2]}}}})");
  const JsonValue plan = json_of(run("plan", {"--pin", pin, "--world-size", "4"}));
  EXPECT_EQ(plan.at("plan").at("ebc").at("small").at("ranks").elements()[0].as_int(), 2);
  EXPECT_EQ(run("plan", {"--pin", pin, "-o", pin}).exit_code, 2);
}

TEST_F(PlanningCommands, RefusesBadFlags) {
  for (const Arguments& flags : std::vector<Arguments>{{"--effort", "0"},
                                                       {"--effort", "much"},
                                                       {"--pin", output},
                                                       {"--min-world-size", "--world-size", "2"}}) {
    const CommandResult result = run("plan", flags);
    EXPECT_EQ(result.exit_code, 2);
    EXPECT_TRUE(mentions_all(result.err, {flags[0]}));
  }
}

TEST_F(PlanningCommands, CheckListsEveryViolation) {
  const Arguments flags = {"--plan",   placing(0, 2), "--world-size", "2",
                           "--memory", "100MB",       "--json"};
  const CommandResult result = run("check", flags);
  EXPECT_EQ(result.exit_code, 2);
  EXPECT_TRUE(mentions_all(result.err,
                           {"2 violations", "'small'", "rank 2 does not exist", "rank 0 needs"}));
  EXPECT_EQ(json_of(result).at("violations").elements().size(), 2);
  EXPECT_EQ(run("explain", flags).exit_code, 2);
}

TEST_F(PlanningCommands, ExplainsWhatMovedAndWritesAPage) {
  EXPECT_TRUE(mentions_all(run("explain", {"--plan", placing(0, 1)}).out,
                           {"Bottleneck", "'big': table_wise on rank 0"}));
  const JsonValue report = json_of(run("explain", {"--plan", placing(0, 1), "--against",
                                                   placing(0, 3), "--html", output, "--json"}));
  EXPECT_EQ(report.at("against").at("loaded_bytes").as_int64(), 10'000'000);
  EXPECT_TRUE(mentions_all(contents_of(output), {"<!DOCTYPE html>", "table_wise on rank 3"}));
  EXPECT_EQ(run("explain", {"--html", config}).exit_code, 2);
}

TEST_F(PlanningCommands, FreshProcessesGiveTheSameBytesWhateverTheOrderOfKeysAndTypes) {
  const std::vector<std::string> spellings = {
      R"("name": "t", "count": 12, "num_embeddings": 9e6, "embedding_dim": 128, "constraints": {"sharding_types": ["table_wise", "column_wise", "row_wise"]})",
      R"("constraints": {"sharding_types": ["row_wise", "table_wise", "column_wise"]}, "embedding_dim": 128, "count": 12, "num_embeddings": 9e6, "name": "t")"};
  for (const std::string world_size : {"4", "5"}) {
    std::string first;
    for (int attempt = 0; attempt < 10; ++attempt) {
      folder.write("config", R"({"tables": [{)" + spellings[attempt % 2] + "}]}");
      const CommandResult result =
          run("plan", {"--world-size", world_size, "--device", "cuda", "--effort", "0.2"});
      ASSERT_EQ(result.exit_code, 0) << result.err;
      if (attempt == 0) first = result.out;
      EXPECT_EQ(result.out, first);
    }
  }
}

TEST_F(PlanningCommands, APlansTopologyIsTheLowestDefault) {
  const double planned_ms =
      json_of(run("plan", {"--world-size", "2", "--device", "cuda", "--serving", "per_rank",
                           "--memory", "200MB", "--batch-size", "64", "-o", output, "--json"}))
          .at("score_ms")
          .as_double();
  const auto scored_ms = [&](const std::string& command, Arguments flags) {
    flags.insert(flags.end(), {"--plan", output, "--json"});
    return json_of(run(command, flags)).at("score_ms").as_double();
  };
  EXPECT_EQ(scored_ms("check", {}), planned_ms);
  EXPECT_EQ(scored_ms("explain", {}), planned_ms);
  const double on_cpu_ms = scored_ms("check", {"--device", "cpu"});
  EXPECT_NE(on_cpu_ms, planned_ms);
  EXPECT_EQ(run("check", {"--plan", output, "--memory", "100MB"}).exit_code, 2);
  // There is no GPU here, so this would fail if it took the device.
  EXPECT_EQ(run("verify", {"--plan", output, "--max-rows", "100"}).exit_code, 0);

  config = folder.write("stated", R"({"topology": {"compute_device": "cpu"}, "tables": [
      {"name": "big", "num_embeddings": 2343750, "embedding_dim": 60},
      {"name": "small", "num_embeddings": 156250, "embedding_dim": 60}]})");
  EXPECT_EQ(scored_ms("check", {}), on_cpu_ms);
}

TEST_F(PlanningCommands, FromKeepsWhatItCanAndSaysWhatMoved) {
  const JsonValue kept = json_of(run("plan", {"--from", placing(2, 1), "-o", output, "--json"}));
  EXPECT_EQ(kept.at("world_size").as_int(), 3);
  EXPECT_EQ(kept.at("moved_bytes").as_int64(), 0);
  const CommandResult shrunk = run("plan", {"--from", output, "--world-size", "2", "-o", output});
  EXPECT_TRUE(mentions_all(shrunk.err,
                           {"Moved", "143.05 MiB", "1 table", "1 of the 2 ranks is worth using"}));
  EXPECT_EQ(json_of(run("plan", {"--tolerance", "2%", "-o", output, "--json"}))
                .at("tolerance")
                .as_double(),
            0.02);
  EXPECT_TRUE(mentions_all(run("plan", {"--tolerance", "2"}).err, {"--tolerance", "0.02 for 2%"}));
}

TEST_F(PlanningCommands, CapacityWritesAPlanAndAPage) {
  const std::string page = folder / "page.html";
  const Arguments machine = {"--qps", "5000", "--cores", "2", "--memory", "8GiB", "-o", output};
  const auto capacity = [&](Arguments flags) {
    flags.insert(flags.end(), machine.begin(), machine.end());
    return run("capacity", flags);
  };
  EXPECT_EQ(capacity({"--p99-ms", "0.01"}).exit_code, 3);
  EXPECT_FALSE(std::filesystem::exists(output));
  EXPECT_EQ(capacity({"--p99-ms", "20", "--html", output}).exit_code, 2);
  const JsonValue report =
      json_of(capacity({"--p99-ms", "20", "--dense-ms", "1", "--html", page, "--json"}));
  EXPECT_EQ(report.at("world_size").as_int(), 1);
  EXPECT_GT(report.at("machines").as_int(), 3);  // The dense layers alone take 5 cores.
  EXPECT_LE(report.at("p99_ms").as_double(), 20);
  EXPECT_EQ(read_json_file(output).at("fleet").at("replicas").as_int(),
            report.at("replicas").as_int());
  EXPECT_EQ(run("check", {"--plan", output}).exit_code, 0);
  EXPECT_GT(std::filesystem::file_size(page), 0);
}

}  // namespace
}  // namespace shardwright
