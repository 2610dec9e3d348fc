// Ten times the usual sizes, and memory with gigabytes of weights. tools/release-check runs these.

#include <filesystem>

#include <gtest/gtest.h>

#include "shardwright/formats/config_json.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/tests/support/checkpoint_edits.h"
#include "shardwright/tests/support/command_line.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

constexpr int64_t kMebibyte = 1 << 20;

class Large : public testing::Test {
 protected:
  static std::string succeed(const std::vector<std::string>& arguments,
                             const ProcessLimits& limits = {}) {
    const CommandResult result = run_shardwright(arguments, limits);
    EXPECT_EQ(result.exit_code, 0) << arguments[0] << ": " << result.err;
    return result.out;
  }

  void write_model(const std::string& text) const {
    const RandomWeights random(read_config(folder.write("config", text)).model, 1);
    std::vector<TensorSpec> tensors;
    for (const std::string& name : random.names()) {
      tensors.push_back(TensorSpec::of(name, ScalarType::kFloat32, random.find(name)->shape));
    }
    SafetensorsWriter writer(floats, tensors);
    std::vector<std::byte> chunk;
    for (const TensorSpec& tensor : tensors) {
      for (int64_t row = 0; row < tensor.rows(); row += 4096) {
        const int64_t rows = std::min<int64_t>(4096, tensor.rows() - row);
        chunk.resize(rows * tensor.row_bytes());
        random.read_rows(tensor.name, row, rows, chunk.data());
        writer.append(tensor.name, chunk);
      }
    }
    writer.commit();
  }

  // Serves table "t" on four processes. `more_bytes` is what a rank may take beyond its plan and
  // batches.
  void expect_peaks_within(const std::string& sharding_type, int64_t most_planned_bytes,
                           int64_t more_bytes) const {
    folder.write("plan", R"({"plan": {"ebc": {"t": {"ranks": [0, 1, 2, 3], "sharding_type": ")" +
                             sharding_type + "\"}}}}");
    const std::string report =
        succeed({"bench", config, "--weights", floats, "--plan", plan, "--processes", "--threads",
                 "1", "--iterations", "3", "--json"});
    const std::vector<JsonValue> ranks =
        parse_json(report, "the report").at("processes").elements();
    EXPECT_EQ(ranks.size(), 4);
    for (const JsonValue& rank : ranks) {
      const auto bytes = [&](const char* key) { return rank.at(key).as_int64(); };
      EXPECT_LE(bytes("planned_bytes"), most_planned_bytes);
      EXPECT_LE(bytes("peak_memory_bytes") - bytes("idle_memory_bytes"),
                bytes("planned_bytes") + bytes("batch_bytes") + more_bytes)
          << report;
    }
  }

  const ScratchFolder folder;
  const std::string config = folder / "config";
  const std::string floats = folder / "floats";
  const std::string quantized = folder / "quantized";
  const std::string plan = folder / "plan";
};

TEST_F(Large, TenThousandTablesInFiftyFilesOnEightyRanks) {
  write_model(R"({"batch_size": 16, "topology": {"world_size": 80, "memory": "1MB"},
                  "tables": [{"name": "t", "count": 1e4, "num_embeddings": 100, "embedding_dim": 16}]})");
  succeed({"quantize", config, "--weights", floats, "-o", quantized, "--split"});
  const std::string index = split_into_files(quantized, 50);
  succeed({"plan", index, "-o", plan});
  succeed({"explain", index, "--plan", plan, "--html", folder / "page"});
  succeed({"verify", index, "--plan", plan});
}

TEST_F(Large, TenTimesTheBatchTheBagAndTheDim) {
  write_model(R"({"batch_size": 5120, "tables": [
      {"name": "long", "num_embeddings": 1e5, "embedding_dim": 16, "pooling_factors": [1000]},
      {"name": "wide", "num_embeddings": 1e4, "embedding_dim": 1280, "pooling_factors": [10]}]})");
  succeed({"verify", config, "--weights", floats, "--world-size", "4", "--memory", "5MB"});
}

TEST_F(Large, TwoGigabytesOfFloatsAreNeverHeld) {
  write_model(R"({"tables": [{"name": "t", "num_embeddings": 4e6, "embedding_dim": 128}]})");
  const ProcessLimits cap{.address_space_bytes = 96 * kMebibyte};
  succeed({"quantize", config, "--weights", floats, "-o", quantized, "--threads", "1"}, cap);
  succeed({"plan", quantized, "--world-size", "4"}, cap);
  for (const char* type : {"row_wise", "column_wise"})
    expect_peaks_within(type, 150'000'000, 16 * kMebibyte);
}

TEST_F(Large, BuffersThatOutweighTheTableAreInThePlannedBytes) {
  write_model(R"({"batch_size": 4096, "tables": [
      {"name": "t", "num_embeddings": 1e6, "embedding_dim": 8, "data_type": "INT4", "pooling_factors": [50]}]})");
  expect_peaks_within("column_wise", 50'000'000, 16 * kMebibyte);
}

}  // namespace
}  // namespace shardwright
