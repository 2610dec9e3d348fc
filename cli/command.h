// What a subcommand is. Each lives in a file of its own, and is listed in program.cc.

#pragma once

#include <memory>

#include "shardwright/cli/flag_set.h"

namespace shardwright::cli {

inline constexpr int kExitSuccess = 0;
inline constexpr int kExitFailure = 1;
inline constexpr int kExitBadInput = 2;
inline constexpr int kExitNoPlan = 3;

class Command {
 public:
  virtual ~Command() = default;

  // Binds the command's flags to its own fields.
  virtual void declare(FlagSet& flags) = 0;

  // Returns the exit code, or throws an Error for run_program() to report.
  virtual int run() = 0;
};

std::unique_ptr<Command> make_plan_command();
std::unique_ptr<Command> make_check_command();
std::unique_ptr<Command> make_explain_command();
std::unique_ptr<Command> make_capacity_command();
std::unique_ptr<Command> make_quantize_command();
std::unique_ptr<Command> make_run_command();
std::unique_ptr<Command> make_verify_command();
std::unique_ptr<Command> make_bench_command();
std::unique_ptr<Command> make_calibrate_command();
std::unique_ptr<Command> make_manifests_command();

}  // namespace shardwright::cli
