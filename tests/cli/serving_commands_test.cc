// `quantize`, `run`, `verify` and `bench`, through the real binary.

#include <filesystem>

#include <gtest/gtest.h>

#include "shardwright/formats/json.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/tests/support/command_line.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

using Arguments = std::vector<std::string>;

// A table of three rows that INT8 holds exactly.
class Commands : public testing::Test {
 protected:
  void SetUp() override {
    write("config", R"({"tables": [{"name": "t", "num_embeddings": 3, "embedding_dim": 4}]})");
    write("batch", R"({"t": [[0, 2], []]})");
    write("plan", R"({"plan": {"ebc": {"t": {"sharding_type": "column_wise", "ranks": [1, 0]}}}})");
    const std::vector<float> rows = {0, 1, 102, 255, 5, 5, 5, 5, 10, 265, 12, 13};
    SafetensorsWriter writer(path("weights"), {TensorSpec::of("ebc.embedding_bags.t.weight",
                                                              ScalarType::kFloat32, {3, 4})});
    writer.append("ebc.embedding_bags.t.weight", std::as_bytes(std::span(rows)));
    writer.commit();
  }

  std::string path(const std::string& name) const { return folder / name; }
  void write(const std::string& name, const std::string& text) const { folder.write(name, text); }

  CommandResult run(const Arguments& more = {}) const {
    Arguments arguments = {"run",    path("config"), "--weights", path("weights"),
                           "--plan", path("plan"),   "--input",   path("batch"),
                           "-o",     path("out")};
    arguments.insert(arguments.end(), more.begin(), more.end());
    return run_shardwright(arguments);
  }

  std::vector<float> saved(const std::string& name) const {
    const Tensor tensor = SafetensorsFile(path("out")).read_tensor(name);
    return {tensor.view.as<float>(), tensor.view.as<float>() + tensor.view.size()};
  }

  void expect_refused(const CommandResult& result, const std::string& fragment) const {
    EXPECT_EQ(result.exit_code, 2);
    EXPECT_MENTIONS(result.err, fragment);
    EXPECT_FALSE(std::filesystem::exists(path("out")));
  }

  static JsonValue report(Arguments arguments) {
    arguments.emplace_back("--json");
    const CommandResult result = run_shardwright(arguments);
    EXPECT_EQ(result.exit_code, 0) << result.err;
    return parse_json(result.out, "standard output");
  }

  const ScratchFolder folder;
  const std::vector<float> expected = {10, 266, 114, 268, 0, 0, 0, 0};
};

TEST_F(Commands, RunSavesOutputsOrShowsThem) {
  ASSERT_EQ(run().exit_code, 0);
  EXPECT_EQ(saved("ebc/t"), expected);
  ASSERT_EQ(run({"--group", "both=t,ebc/t"}).exit_code, 0);
  EXPECT_EQ(saved("both"),
            (std::vector<float>{10, 266, 114, 268, 10, 266, 114, 268, 0, 0, 0, 0, 0, 0, 0, 0}));
  const CommandResult shown = run_shardwright({"run", path("config"), "--weights", path("weights"),
                                               "--input", path("batch"), "--output-dtype", "FP16"});
  EXPECT_MENTIONS(shown.out, "ebc/t: fp16 [2, 4]");
  EXPECT_MENTIONS(shown.out, "266");
}

TEST_F(Commands, AQuantizedCheckpointIsItsOwnConfig) {
  const JsonValue table = report({"quantize", path("config"), "--weights", path("weights"), "-o",
                                  path("quantized"), "--split", "--world-size", "3"})
                              .at("tables")
                              .elements()
                              .at(0);
  EXPECT_EQ(table.at("data_type").as_string(), "INT8");
  EXPECT_EQ(table.at("relative_rms_error").as_double(), 0);
  EXPECT_EQ(table.at("written_bytes").as_int64(), 3 * 8);
  const JsonValue ran =
      report({"run", path("quantized"), "--input", path("batch"), "-o", path("out")});
  EXPECT_EQ(ran.at("world_size").as_int(), 3);
  EXPECT_EQ(saved("ebc/t"), expected);
}

TEST_F(Commands, BrokenJsonIsRefused) {
  write("config", "{\"tables\": [\n{\"name\" \"t\"}]}");
  expect_refused(run(), "line 2");
}

TEST_F(Commands, ATruncatedCheckpointIsRefused) {
  std::filesystem::resize_file(path("weights"), std::filesystem::file_size(path("weights")) - 1);
  expect_refused(run(), "truncated");
  expect_refused(run_shardwright(
                     {"quantize", path("config"), "--weights", path("weights"), "-o", path("out")}),
                 "truncated");
}

TEST_F(Commands, ATensorOfTheWrongShapeIsRefused) {
  write("config", R"({"tables": [{"name": "t", "num_embeddings": 4, "embedding_dim": 4}]})");
  expect_refused(run(), "is fp32 [3, 4], but the config needs");
}

TEST_F(Commands, AnInvalidPlanIsRefused) {
  expect_refused(run({"--world-size", "1"}), "rank 1 does not exist");
}

TEST_F(Commands, ABadIdIsRefusedOrSkipped) {
  write("batch", R"({"t": [[0, 2], [3]]})");
  expect_refused(run(), "feature 't', sample 1: id 3");
  EXPECT_MENTIONS(run({"--bad-ids", "skip"}).err, "Skipped 1 bad id");
  EXPECT_EQ(saved("ebc/t"), expected);
  EXPECT_EQ(run().exit_code, 2);
  EXPECT_EQ(saved("ebc/t"), expected) << "a failure must leave the earlier file";
}

TEST_F(Commands, AnOutputMayNotReplaceAnInput) {
  for (const char* input : {"config", "weights", "plan", "batch"}) {
    expect_refused(run({"-o", path(std::string("./") + input)}), input);
  }
  EXPECT_EQ(run().exit_code, 0);
}

TEST_F(Commands, BadUsageNamesTheCause) {
  expect_refused(run_shardwright({}), "a command is needed");
  expect_refused(run_shardwright({"verfy"}), "did you mean 'verify'");
  expect_refused(run({"--wold-size", "2"}), "did you mean '--world-size'");
  expect_refused(run({"--world-size", "0"}),
                 "--world-size: '0' is not a whole number from 1 to 65536");
  expect_refused(run({"--device", "tpu"}), "--device: 'tpu' is not one of cpu, cuda");
  expect_refused(run({"--memory", "lots"}), "--memory: ");
  expect_refused(run({"stray"}), "does not take 'stray'");
  expect_refused(run_shardwright({"run", path("config")}), "--input is required");
  expect_refused(run_shardwright({"run", path("config"), "--input", path("batch")}),
                 "--weights is needed");
  const CommandResult help = run_shardwright({"run", "--help"});
  EXPECT_EQ(help.exit_code, 0);
  EXPECT_MENTIONS(help.out, "--bad-ids");
}

TEST_F(Commands, ExitCodesTellNoPlanFromAMissingDevice) {
  EXPECT_EQ(run_shardwright({"verify", path("config"), "--memory", "8"}).exit_code, 3);
  const CommandResult on_gpu = run({"--device", "cuda"});
  EXPECT_EQ(on_gpu.exit_code, 1);
  EXPECT_MENTIONS(on_gpu.err, "--device cpu");
}

TEST_F(Commands, VerifyShrinksARealModelAndItsPlan) {
  const JsonValue result =
      report({"verify", "configs/criteo_kaggle.json", "--world-size", "4", "--max-rows", "1e3"});
  EXPECT_TRUE(result.at("passed").as_bool());
  EXPECT_EQ(result.at("values").as_int64(), 512 * 26 * 16);

  write("config", R"({"tables": [{"name": "t", "num_embeddings": 1e12, "embedding_dim": 4}]})");
  write("plan", R"({"plan": {"ebc": {"t": {"sharding_type": "row_wise", "ranks": [1, 0], "shards": [
      {"shard_offsets": [0, 0], "shard_sizes": [25e10, 4]},
      {"shard_offsets": [25e10, 0], "shard_sizes": [75e10, 4]}]}}}})");
  const JsonValue shrunk =
      report({"verify", path("config"), "--plan", path("plan"), "--max-rows", "32"});
  EXPECT_EQ(shrunk.at("rank_bytes").elements().at(0).as_int64(), 24 * 8);
  const CommandResult whole = run_shardwright({"verify", path("config")});
  EXPECT_EQ(whole.exit_code, 1);
  EXPECT_MENTIONS(whole.err, "random weights");
  EXPECT_MENTIONS(whole.err, "Try --max-rows");
}

TEST_F(Commands, BenchReportsWhatItRan) {
  const JsonValue result = report({"bench", path("config"), "--iterations", "7", "--threads", "1"});
  EXPECT_EQ(result.at("calls").as_int(), 7);
  EXPECT_EQ(result.at("batches").as_int(), 7 + 3);
  EXPECT_EQ(result.at("output_bytes").as_int(), 512 * 4 * 4);
  EXPECT_LE(result.at("latency_us").at("p50").as_double(),
            result.at("latency_us").at("p99").as_double());
  EXPECT_EQ(report({"bench", path("config"), "--iterations", "1", "--input", path("batch"),
                    "--input", path("batch")})
                .at("batches")
                .as_int(),
            2);
}

}  // namespace
}  // namespace shardwright
