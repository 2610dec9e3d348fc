// `calibrate`, through the real binaries. No test depends on what the times are.

#include <gtest/gtest.h>

#include "shardwright/formats/json.h"
#include "shardwright/formats/topology_json.h"
#include "shardwright/tests/support/command_line.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

TEST(Calibrate, WritesATopologyThatThePlannerTakes) {
  const ScratchFolder folder;
  const CommandResult result =
      run_shardwright({"calibrate", "--seconds", "0.01", "-o", folder / "topology", "--json"});
  ASSERT_EQ(result.exit_code, 0) << result.err;
  const Topology topology = read_topology(folder / "topology");
  EXPECT_EQ(topology, Topology{.costs = topology.costs});  // The config's ranks and memory stand.
  for (const auto& [name, member] : kCostFields) {
    const bool is_of_server =
        name == "request_us" || name == "shard_call_us" || name == "server_gb_per_s";
    EXPECT_EQ((topology.costs.*member).has_value(),
              !name.starts_with("inter_host") && name.find("_read_") == name.npos && !is_of_server)
        << name;
  }
  const JsonValue report = parse_json(result.out, "the report");
  for (const char* kind : {"lookups", "messages"}) {
    ASSERT_FALSE(report.at(kind).elements().empty());
    for (const JsonValue& probe : report.at(kind).elements()) {
      EXPECT_GT(probe.at("measured_ms").as_double(), 0);
    }
  }
  const std::vector<std::string> plan = {"plan", "configs/criteo_kaggle.json", "--world-size", "2"};
  std::vector<std::string> calibrated = plan;
  calibrated.insert(calibrated.end(), {"--topology", folder / "topology"});
  const CommandResult planned = run_shardwright(calibrated);
  EXPECT_EQ(planned.exit_code, 0) << planned.err;
  EXPECT_NE(planned.out, run_shardwright(plan).out);
}

TEST(Calibrate, OneProcessStatesNoCostOfMessages) {
  const CommandResult result =
      run_shardwright({"calibrate", "--seconds", "0.01", "--world-size", "1"});
  ASSERT_EQ(result.exit_code, 0) << result.err;
  const CostConstants costs = parse_topology(parse_json(result.out, "the topology")).costs;
  EXPECT_TRUE(costs.id_ns);
  EXPECT_FALSE(costs.intra_host_gb_per_s || costs.intra_host_message_us || costs.remote_route_ns);
  EXPECT_NE(result.err.find("Messages: not measured"), std::string::npos) << result.err;
}

TEST(Calibrate, RefusesBadUsageAndKeepsAnEarlierFile) {
  const ScratchFolder folder;
  const std::string earlier = folder.write("topology", "earlier");
  const auto expect_refused = [](std::vector<std::string> flags, const std::string& cause) {
    flags.insert(flags.begin(), "calibrate");
    const CommandResult result = run_shardwright(flags);
    EXPECT_EQ(result.exit_code, 2) << cause;
    EXPECT_NE(result.err.find(cause), std::string::npos) << result.err;
  };
  expect_refused({"-o", earlier, "--device", "tpu"}, "'tpu' is not one of cpu, cuda");
  expect_refused({"-o", earlier, "--seconds", "0"}, "above 0 and at most 600");
  expect_refused({"-o", earlier, "--world-size", "1000"}, "at most 256 ranks");
  expect_refused({"-o", earlier, "--local-world-size", "1"}, "all 2 ranks would be on this host");
  expect_refused({"--json", "--world-size", "1"}, "--json needs -o");
  expect_refused({"-o", folder / "missing/topology"}, "missing");
  EXPECT_EQ(contents_of(earlier), "earlier");
  EXPECT_EQ(folder.entries(), 1);
}

}  // namespace
}  // namespace shardwright
