#include "shardwright/cli/program.h"

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <new>
#include <vector>

#include <fmt/format.h>

#include "shardwright/cli/command.h"
#include "shardwright/cli/console.h"
#include "shardwright/cli/group_command.h"
#include "shardwright/cli/launcher.h"
#include "shardwright/comm/rendezvous.h"
#include "shardwright/core/error.h"

namespace shardwright::cli {
namespace {

std::string beside_this_program(const char* name) {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

std::vector<std::string> as_rank(std::span<const char* const> arguments,
                                 const RankSupport& support) {
  std::vector<std::string> command = support.rank_program;
  if (command.empty()) command = {beside_this_program("shardwright-rank")};
  command.insert(command.end(), arguments.begin() + 1, arguments.end());
  return command;
}

// Here, as a rank of the group that a launcher has described, or in processes of its own.
int run_command(Command& command, std::span<const char* const> arguments,
                const RankSupport& support) {
  auto* grouped = dynamic_cast<GroupCommand*>(&command);
  if (grouped == nullptr) return command.run();
  Ranks& ranks = grouped->ranks();
  if (launched_as_rank()) {
    if (!support.join) hand_over(as_rank(arguments, support));
    ranks.group.communicator = support.join(ranks.timeout);
  } else if (ranks.start_processes) {
    launch_ranks(as_rank(arguments, support), grouped->count_ranks());
    return kExitSuccess;
  }
  return command.run();
}

int run(std::span<const char* const> arguments, const RankSupport& support,
        std::unique_ptr<Command> serve) {
  if (!serve && arguments.size() > 1 && arguments[1] == std::string_view("serve")) {
    std::vector<std::string> command(arguments.begin(), arguments.end());
    command[0] = support.serve_program.empty() ? beside_this_program("shardwright-serve")
                                               : support.serve_program;
    hand_over(command);
  }
  std::vector<std::unique_ptr<Command>> commands;
  std::vector<Subcommand> subcommands;
  const auto add = [&](const char* name, std::unique_ptr<Command> command, const char* summary) {
    subcommands.push_back({name, summary, [own = command.get()](FlagSet& flags) {
                             if (own != nullptr) own->declare(flags);
                           }});
    commands.push_back(std::move(command));
  };
  add("plan", make_plan_command(), "Find a sharding plan, and prove how good it is");
  add("check", make_check_command(), "Validate any plan, list every violation, and score it");
  add("explain", make_explain_command(), "Show where a plan's time and memory go, or what moved");
  add("capacity", make_capacity_command(), "Find how many machines carry a load within a p99");
  add("quantize", make_quantize_command(), "Stream a float checkpoint to a quantized one");
  add("run", make_run_command(), "Shard the model and look a batch up");
  add("verify", make_verify_command(), "Shard the model and compare it with the unsharded one");
  add("bench", make_bench_command(), "Measure latency and throughput");
  add("calibrate", make_calibrate_command(), "Measure this machine's costs, for the planner");
  add("serve", std::move(serve), "Serve a model over HTTP and gRPC");
  add("manifests", make_manifests_command(), "Write the Kubernetes objects that serve a plan");

  const std::optional<size_t> chosen = parse_command_line(
      arguments, "Plans, quantizes and shards the embedding tables of recommender models.",
      fmt::format("shardwright {}", kVersion), subcommands);
  if (chosen && !commands[*chosen]) refuse("`serve` must be the first argument");
  const int code = chosen ? run_command(*commands[*chosen], arguments, support) : kExitSuccess;
  flush_results();
  return code;
}

int report(const char* message, int code) {
  std::fflush(stdout);
  if (!leave_error_for_launcher(message)) note("error: {}\n", message);
  return code;
}

}  // namespace

int run_program(std::span<const char* const> arguments, const RankSupport& support) {
  return run_program(arguments, support, nullptr);
}

int run_program(std::span<const char* const> arguments, const RankSupport& support,
                std::unique_ptr<Command> serve) {
  hold_closed_streams();
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file size is then an error like a full disk.
  try {
    return run(arguments, support, std::move(serve));
  } catch (const Error& error) {
    return report(error.what(), error.kind() == ErrorKind::kInvalidInput ? kExitBadInput
                                : error.kind() == ErrorKind::kNoPlan     ? kExitNoPlan
                                                                         : kExitFailure);
  } catch (const std::bad_alloc&) {
    return report("out of memory", kExitFailure);
  } catch (const std::exception& error) {
    return report(error.what(), kExitFailure);
  }
}

}  // namespace shardwright::cli
