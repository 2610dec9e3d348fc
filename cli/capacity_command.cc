#include <cstdlib>

#include "shardwright/cli/command.h"
#include "shardwright/cli/console.h"
#include "shardwright/cli/plan_review.h"
#include "shardwright/core/limits.h"
#include "shardwright/core/process_limits.h"
#include "shardwright/formats/output_file.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/server/capacity/capacity_report.h"

namespace shardwright::cli {
namespace {

class CapacityCommand final : public Command {
 public:
  void declare(FlagSet& flags) override {
    flags.add_number({"--qps", "N", "Queries a second. A query is one batch", true}, question_.qps);
    flags.add_number({"--p99-ms", "X", "The 99th percentile to stay within", true},
                     question_.p99_ms);
    flags.add_whole({"--cores", "N", "Of a machine. Default: this one's"}, cores_, 1, kMaxCores);
    flags.add_whole({"--spare-replicas", "N", "That may be lost. Default: 1"},
                    question_.spare_replicas, 0, kMaxReplicas - 1);
    flags.add_number(
        {"--dense-ms", "X", "A query's dense layers on one core. Default: a package's"}, dense_ms_);
    flags.add_text({"-o,--output", "FILE", "Write the plan, with the fleet's size"}, output_path_);
    flags.add_text({"--html", "FILE", "Plot machines against load and latency"}, html_path_);
    shared_.declare(flags);
  }

  int run() override {
    std::optional<OutputFile> plan_file;
    std::optional<OutputFile> page;
    if (output_path_ && html_path_ &&
        std::filesystem::weakly_canonical(std::filesystem::absolute(*output_path_)) ==
            std::filesystem::weakly_canonical(std::filesystem::absolute(*html_path_)))
      refuse("-o and --html name the same file");
    if (output_path_) shared_.protect_inputs(*output_path_);
    if (html_path_) shared_.protect_inputs(*html_path_);
    const Config config = shared_.read_config();
    if (config.topology.memory_bytes.empty()) refuse("--memory is needed: that of one machine");
    if (output_path_) plan_file.emplace(*output_path_);
    if (html_path_) page.emplace(*html_path_);

    // As in the server, each query has one thread for its dense layers.
    setenv("OMP_NUM_THREADS", "1", 1);
    question_.cores = cores_.value_or(usable_cpus());
    question_.world_size = shared_.world_size;
    question_.dense = server::dense_cost(shared_.package_path, config.model, dense_ms_);
    const server::Capacity capacity =
        plan_capacity(config.model, config.topology, shared_.planner, question_);

    if (plan_file) plan_file->write(format_plan(capacity.plan, *capacity.plan.topology));
    if (page) page->write(capacity_html(capacity));
    print_result(shared_.json ? capacity_json(capacity) : summarize_capacity(capacity),
                 output_path_);
    if (plan_file) plan_file->commit();
    if (page) page->commit();
    print_warnings(capacity.warnings);
    return kExitSuccess;
  }

 private:
  SharedFlags shared_;
  server::CapacityQuestion question_;
  std::optional<int> cores_;
  std::optional<double> dense_ms_;
  std::optional<std::string> output_path_;
  std::optional<std::string> html_path_;
};

}  // namespace

std::unique_ptr<Command> make_capacity_command() { return std::make_unique<CapacityCommand>(); }

}  // namespace shardwright::cli
