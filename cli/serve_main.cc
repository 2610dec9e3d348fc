// It is in a program of its own, `shardwright-serve`, so that the others need no gRPC.

#include "shardwright/cli/command.h"
#include "shardwright/cli/console.h"
#include "shardwright/cli/program.h"
#include "shardwright/cli/serve_flags.h"
#include "shardwright/cli/workload.h"
#include "shardwright/formats/batch_file.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/server/server.h"

namespace shardwright::cli {
namespace {

class ServeCommand final : public Command {
 public:
  void declare(FlagSet& flags) override {
    flags.add_text(
        {"--plan", "FILE", "For versions without a plan.json. Default: plan automatically"},
        plan_path_);
    flags.add_switch("--ids-are-rows", inputs_.ids_are_rows,
                     "Clients map raw ids themselves; ignore any id map");
    declare_server(flags, options_);
    shared_.declare(
        flags, {"PATH", "PATH", "A checkpoint, a package, or a folder of numbered versions", true});
  }

  int run() override {
    if (options_.rank && options_.is_front_end())
      refuse("--rank makes a shard server and --shard a front end; give one of them");
    options_.program_version = kVersion;
    options_.path = shared_.package_path.value_or(shared_.config_path);
    if (options_.name.empty()) options_.name = default_model_name(options_.path);
    for (const std::filesystem::path& path : options_.warmup_inputs) read_batch(path);
    if (plan_path_) plan_ = read_plan(*plan_path_);
    if (plan_ && plan_->fleet && shared_.runtime.threads == 0)
      shared_.runtime.threads = plan_->fleet->threads;
    shared_.runtime.executor = make_thread_pool(shared_.runtime.threads);
    server::serve(options_, std::bind_front(&ServeCommand::open, this),
                  std::bind_front(&ServeCommand::announce, this));
    return kExitSuccess;
  }

 private:
  server::OpenedTables open(const server::VersionFiles& files) const {
    if (!stored_config(SafetensorsFile(files.tables))) {
      refuse("{} holds no model config; write it with `export` or `quantize`",
             printable(files.tables.native()));
    }
    SharedFlags shared = shared_;
    shared.config_path = files.tables;
    shared.package_path.reset();
    Workload workload = Workload::open(shared, inputs_);
    workload.options.sharding_plan = plan_;
    return {std::move(workload.model), std::move(workload.options), std::move(workload.weights)};
  }

  void announce(const server::Endpoint& http, const server::Endpoint& grpc) const {
    if (shared_.json) {
      JsonWriter json;
      json.begin_object(JsonLayout::kOneLine)
          .field("name", options_.name)
          .field("http", http.text())
          .field("grpc", grpc.text());
      return print_result(json.end().finish() + "\n");
    }
    print_result(
        fmt::format("Serving  {}{}\nHTTP     {}://{}\ngRPC     {}\n", printable(options_.name),
                    options_.rank ? fmt::format(", rank {}", *options_.rank) : "",
                    options_.security.certificate ? "https" : "http", http.text(), grpc.text()));
  }

  SharedFlags shared_;
  WorkloadFlags inputs_;
  std::optional<std::string> plan_path_;
  std::optional<ShardingPlan> plan_;
  server::ServerOptions options_;
};

}  // namespace
}  // namespace shardwright::cli

int main(int argc, char** argv) {
  using shardwright::cli::ServeCommand;
  return shardwright::cli::run_program({argv, static_cast<size_t>(argc)}, {},
                                       std::make_unique<ServeCommand>());
}
