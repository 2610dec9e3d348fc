// --processes, through the real binaries.

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <set>
#include <sstream>
#include <thread>

#include <gtest/gtest.h>

#include "shardwright/formats/json.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/tests/support/command_line.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {
namespace {

using Arguments = std::vector<std::string>;

Arguments operator+(Arguments a, const Arguments& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

// A table of three rows that INT8 holds exactly, row-wise on two ranks.
class Processes : public testing::Test {
 protected:
  void SetUp() override {
    folder.write("config",
                 R"({"tables": [{"name": "t", "num_embeddings": 3, "embedding_dim": 4}]})");
    folder.write("plan",
                 R"({"plan": {"ebc": {"t": {"sharding_type": "row_wise", "ranks": [1, 0]}}}})");
    folder.write("batch0", R"({"t": [[0, 2], []]})");
    folder.write("batch1", R"({"t": [[1]]})");
    const std::vector<float> rows = {0, 1, 102, 255, 5, 5, 5, 5, 10, 265, 12, 13};
    const std::string name = "ebc.embedding_bags.t.weight";
    SafetensorsWriter writer(folder / "weights",
                             {TensorSpec::of(name, ScalarType::kFloat32, {3, 4})});
    writer.append(name, std::as_bytes(std::span(rows)));
    writer.commit();
  }

  Arguments command(const std::string& name) const {
    return {name,     folder / "config", "--weights",  folder / "weights",
            "--plan", folder / "plan",   "--processes"};
  }

  std::vector<float> saved(const std::string& file) const {
    const Tensor tensor = SafetensorsFile(folder / file).read_tensor("ebc/t");
    return {tensor.view.as<float>(), tensor.view.as<float>() + tensor.view.size()};
  }

  ScratchFolder folder;
};

TEST_F(Processes, RunGivesEachRankItsOwnOutputs) {
  const CommandResult result =
      run_shardwright(command("run") + Arguments{"--input", folder / "batch{rank}", "-o",
                                                 folder / "out{rank}", "--source-rank", "1"});
  ASSERT_EQ(result.exit_code, 0) << result.err;
  EXPECT_EQ(saved("out0"), (std::vector<float>{10, 266, 114, 268, 0, 0, 0, 0}));
  EXPECT_EQ(saved("out1"), (std::vector<float>{5, 5, 5, 5}));
}

TEST_F(Processes, RunServesOneBatchInEveryWay) {
  for (const std::string serving : {"per_rank", "front_end", "same_batch"}) {
    const CommandResult result =
        run_shardwright(command("run") + Arguments{"--input", folder / "batch0", "-o",
                                                   folder / serving, "--serving", serving});
    ASSERT_EQ(result.exit_code, 0) << result.err;
    EXPECT_EQ(saved(serving), (std::vector<float>{10, 266, 114, 268, 0, 0, 0, 0}));
  }
}

TEST_F(Processes, ABadBatchGivesOneMessageAndNoFiles) {
  folder.write("batch1", R"({"t": [[3]]})");
  const int64_t files = folder.entries();
  const CommandResult result = run_shardwright(
      command("run") + Arguments{"--input", folder / "batch{rank}", "-o", folder / "out{rank}"});
  EXPECT_EQ(result.exit_code, 2);
  EXPECT_TRUE(result.err.starts_with("error: rank 1: feature 't', sample 0: id 3 is outside"))
      << result.err;
  EXPECT_EQ(std::ranges::count(result.err, '\n'), 1);
  EXPECT_EQ(folder.entries(), files);
}

TEST_F(Processes, NoRankOverwritesWhatAnotherReads) {
  folder.write("m.safetensors.index.json",
               R"({"weight_map": {"ebc.embedding_bags.t.weight": "weights"}})");
  const std::string weights = contents_of(folder / "weights");
  const CommandResult result = run_shardwright(
      command("run") + Arguments{"--weights", folder / "m.safetensors.index.json", "--source-rank",
                                 "1", "--input", folder / "batch0", "-o", folder / "weights"});
  EXPECT_EQ(result.exit_code, 2) << result.err;
  EXPECT_TRUE(contents_of(folder / "weights") == weights);
}

TEST_F(Processes, FlagsThatCannotWorkAreRefused) {
  const auto expect = [](const Arguments& arguments, const std::string& message) {
    const CommandResult result = run_shardwright(arguments);
    EXPECT_EQ(result.exit_code, 2);
    EXPECT_MENTIONS(result.err, message);
  };
  expect({"bench", folder / "config", "--source-rank", "0"}, "--source-rank needs --processes");
  const Arguments one_each = {"--input", folder / "batch{rank}"};
  expect(command("bench") + one_each + Arguments{"--serving", "front_end"},
         "only rank 0 has batches");
  expect(command("verify") + one_each + Arguments{"--source-rank", "0"},
         "only that rank can verify");
  expect(command("bench") + Arguments{"--timeout", "0"}, "between 1 ms and a week");
  expect(command("bench") + Arguments{"--world-size", "1000"}, "at most 256 ranks");
  expect(command("run") + Arguments{"--input", folder / "batch{rank}", "-o", folder / "out"},
         "with {rank} in it too");
}

TEST_F(Processes, VerifyAndBenchReportForAllRanks) {
  const Arguments model = {"configs/criteo_kaggle.json",
                           "--max-rows",
                           "1000",
                           "--batch-size",
                           "8",
                           "--world-size",
                           "3",
                           "--processes",
                           "--json"};
  const CommandResult verified = run_shardwright(Arguments{"verify"} + model);
  ASSERT_EQ(verified.exit_code, 0) << verified.err;
  const CommandResult alone = run_shardwright(
      Arguments{"verify"} + model + Arguments{"--source-rank", "2", "--serving", "same_batch"});
  ASSERT_EQ(alone.exit_code, 0) << alone.err;
  EXPECT_EQ(parse_json(verified.out, "verify").at("values").as_int64(),
            3 * parse_json(alone.out, "verify").at("values").as_int64());

  const CommandResult timed =
      run_shardwright(Arguments{"bench"} + model + Arguments{"--iterations", "5"});
  ASSERT_EQ(timed.exit_code, 0) << timed.err;
  EXPECT_EQ(parse_json(timed.out, "bench").at("processes").elements().size(), 3);
}

// The addresses, in /proc's hexadecimal, on which a process listens for TCP.
std::vector<std::string> listening_addresses(pid_t process) {
  const std::filesystem::path proc = "/proc/" + std::to_string(process);
  std::set<std::string> open_files;
  std::error_code closed;
  for (const auto& entry : std::filesystem::directory_iterator(proc / "fd", closed)) {
    open_files.insert(std::filesystem::read_symlink(entry, closed));
  }
  std::vector<std::string> addresses;
  std::istringstream lines(contents_of(proc / "net/tcp") + contents_of(proc / "net/tcp6"));
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    const std::vector<std::string> fields(std::istream_iterator<std::string>(words), {});
    if (fields[3] == "0A" && open_files.contains("socket:[" + fields[9] + "]")) {
      addresses.push_back(fields[1].substr(0, fields[1].find(':')));
    }
  }
  return addresses;
}

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const std::string name = entry.path().filename();
    if (name.find_first_not_of("0123456789") != name.npos) continue;
    std::ifstream status(entry.path() / "status");
    std::string word;
    while (status >> word && word != "PPid:") continue;
    if (pid_t found = 0; status >> found && found == parent) children.push_back(std::stoi(name));
  }
  return children;
}

// A `bench` that would never end, once both of its ranks are listening.
class Endless : public Processes {
 protected:
  void SetUp() override {
    Processes::SetUp();
    prctl(PR_SET_CHILD_SUBREAPER, 1);  // Orphans come to us, so they can be waited for.
    Arguments arguments = Arguments{"cli/shardwright"} + command("bench") +
                          Arguments{"--input", folder / "batch0", "--warmup", "1e15"};
    std::vector<char*> argv(arguments.size() + 1);
    for (size_t i = 0; i < arguments.size(); ++i) argv[i] = arguments[i].data();
    std::signal(SIGINT, SIG_DFL);  // A test runner may have had it ignored.
    ASSERT_EQ(posix_spawn(&launcher, argv[0], nullptr, nullptr, argv.data(), environ), 0);
    // The store, and Gloo on each rank.
    while (addresses.size() < 3) {
      ASSERT_EQ(waitpid(launcher, nullptr, WNOHANG), 0);
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      ranks = children_of(launcher);
      addresses.clear();
      for (const pid_t rank : ranks) {
        if (contents_of("/proc/" + std::to_string(rank) + "/comm").starts_with("shardwright-")) {
          addresses = addresses + listening_addresses(rank);
        }
      }
    }
  }

  int status_after(pid_t target, int signal) const {
    kill(target, signal);
    int status = 0;
    waitpid(launcher, &status, 0);
    return status;
  }

  pid_t launcher = 0;
  std::vector<pid_t> ranks;
  std::vector<std::string> addresses;
};

TEST_F(Endless, ListensOnLoopbackOnlyAndLeavesNoChildAfterCtrlC) {
  for (const std::string& address : addresses) EXPECT_EQ(address, "0100007F");
  const int status = status_after(launcher, SIGINT);
  EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGINT);
  EXPECT_TRUE(children_of(getpid()).empty());
}

TEST_F(Endless, RanksDieWithAKilledLauncher) {
  status_after(launcher, SIGKILL);
  for (const pid_t rank : ranks) EXPECT_EQ(waitpid(rank, nullptr, 0), rank);
}

TEST_F(Endless, AKilledRankEndsTheCommand) {
  const int status = status_after(ranks[1], SIGKILL);
  EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) == 1);
  EXPECT_TRUE(children_of(getpid()).empty());
}

}  // namespace
}  // namespace shardwright
