#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <new>
#include <vector>

#include <fmt/format.h>

#include "shardwright/cli/command.h"
#include "shardwright/core/error.h"

namespace shardwright::cli {
namespace {

int run(std::span<const char* const> arguments) {
  std::vector<std::unique_ptr<Command>> commands;
  std::vector<Subcommand> subcommands;
  const auto add = [&](const char* name, std::unique_ptr<Command> command, const char* summary) {
    subcommands.push_back({name, summary, std::bind_front(&Command::declare, command.get())});
    commands.push_back(std::move(command));
  };
  add("plan", make_plan_command(), "Find a sharding plan, and prove how good it is");
  add("check", make_check_command(), "Validate any plan, list every violation, and score it");
  add("explain", make_explain_command(), "Show where a plan's time and memory go, or what moved");
  add("quantize", make_quantize_command(), "Stream a float checkpoint to a quantized one");
  add("run", make_run_command(), "Shard the model and look a batch up");
  add("verify", make_verify_command(), "Shard the model and compare it with the unsharded one");
  add("bench", make_bench_command(), "Measure latency and throughput");

  const std::optional<size_t> chosen = parse_command_line(
      arguments, "Plans, quantizes and shards the embedding tables of recommender models.",
      subcommands);
  const int code = chosen ? commands[*chosen]->run() : kExitSuccess;
  if (std::fflush(stdout) != 0) {
    fail(ErrorKind::kUnavailable, "cannot write to standard output: {}", std::strerror(errno));
  }
  return code;
}

int report(const char* message, int code) {
  std::fprintf(stderr, "error: %s\n", message);
  return code;
}

}  // namespace
}  // namespace shardwright::cli

int main(int argc, char** argv) {
  namespace cli = shardwright::cli;
  using shardwright::ErrorKind;
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file size is then an error like a full disk.
  try {
    return cli::run({argv, static_cast<size_t>(argc)});
  } catch (const shardwright::Error& error) {
    return cli::report(error.what(), error.kind() == ErrorKind::kInvalidInput ? cli::kExitBadInput
                                     : error.kind() == ErrorKind::kNoPlan     ? cli::kExitNoPlan
                                                                              : cli::kExitFailure);
  } catch (const std::bad_alloc&) {
    return cli::report("out of memory", cli::kExitFailure);
  } catch (const std::exception& error) {
    return cli::report(error.what(), cli::kExitFailure);
  }
}
