#include "shardwright/cli/package_commands.h"

#include <algorithm>
#include <functional>

#include <fmt/ranges.h>

#include "shardwright/cli/command.h"
#include "shardwright/cli/console.h"
#include "shardwright/inference/package.h"

namespace shardwright::cli {
namespace {

constexpr size_t kValuesShown = 8;

// Loads the package, and has the ranks that have a batch call `use`. The others only serve shards,
// and so need no LibTorch. `prepare` comes before the long load.
ShardResult with_package(const PackageCommands& command, bool has_batch,
                         const std::function<void(const DenseModel&)>& prepare,
                         const std::function<void(const Package&)>& use) {
  std::optional<DenseModel> dense;
  command.ranks.together("load", [&] {
    if (has_batch) prepare(dense.emplace(*command.shared.package_path));
  });
  ShardResult sharded = command.workload.shard();
  command.ranks.look_up(sharded.model, [&] {
    if (dense) use(Package(*dense, sharded.model));
  });
  return sharded;
}

JsonWriter begin_report(const ShardResult& sharded) {
  JsonWriter json;
  write_sharding(sharded, json.begin_object().field("version", kFormatVersion));
  return json;
}

}  // namespace

int PackageCommands::run(const std::optional<std::string>& batch_path,
                         const std::optional<std::string>& output_path) const {
  ModelInputs inputs;
  std::vector<DenseTensor> outputs;
  const ShardResult sharded = with_package(
      *this, batch_path.has_value(),
      [&](const DenseModel& dense) { inputs = dense.read_inputs(*batch_path); },
      [&](const Package& package) { outputs = package.forward(inputs); });
  ranks.together("run", [&] {
    if (ranks.rank() != 0 || !shared.json) return;
    JsonWriter json = begin_report(sharded);
    json.key("outputs").begin_array();
    for (const DenseTensor& output : outputs) {
      json.begin_object(JsonLayout::kOneLine).field("name", output.name);
      json.field("dtype", output.dtype).field("shape", output.shape);
      if (!output_path) json.field("values", output.values());
      json.end();
    }
    print_result(json.end().end().finish(), output_path);
  });
  ranks.together("run", [&] {
    if (output_path) write_dense_tensors(*output_path, outputs);
  });
  if (ranks.rank() != 0 || shared.json) return kExitSuccess;
  note("Sharded {}.\n", describe_sharding(sharded));
  if (output_path)
    note("Wrote {} to {}.\n", counted(std::ssize(outputs), "output"), printable(*output_path));
  for (const DenseTensor& output : output_path ? std::vector<DenseTensor>() : outputs) {
    const std::vector<double> values = output.values();
    fmt::print("{}: {}\n  {:.5g}{}\n", printable(output.name), output.describe(),
               fmt::join(std::span(values).first(std::min(values.size(), kValuesShown)), " "),
               values.size() > kValuesShown ? " ..." : "");
  }
  return kExitSuccess;
}

int PackageCommands::verify() const {
  double largest_error = 0;
  const ShardResult sharded = with_package(
      *this, ranks.has_batch(workload.options.topology.serving, false), [](const DenseModel&) {},
      [&](const Package& package) { largest_error = package.verify(); });
  if (ranks.rank() != 0) return kExitSuccess;
  if (shared.json) {
    fmt::print("{}", begin_report(sharded)
                         .field("passed", true)
                         .field("largest_error", largest_error)
                         .end()
                         .finish());
  } else {
    fmt::print("Sharded  {}\n", describe_sharding(sharded));
    fmt::print("OK       the example's outputs are at most {:.2g} from PyTorch's\n", largest_error);
  }
  return kExitSuccess;
}

int PackageCommands::bench(std::span<const std::string> batch_paths,
                           const TimingOptions& timing) const {
  std::vector<ModelInputs> batches;
  const auto read_batches = [&](const DenseModel& dense) {
    for (const std::string& path : batch_paths)
      batches.push_back(dense.read_inputs(ranks.own_path(path)));
    if (batches.empty()) batches.push_back(dense.example_inputs());
  };
  Latency latency;
  const auto time = [&](const Package& package) {
    std::vector<CallSize> sizes;
    sizes.reserve(batches.size());
    for (const ModelInputs& inputs : batches) {
      sizes.push_back({package.forward(inputs).front().rows(),
                       inputs.features ? inputs.features->values.rows() : 0});
    }
    latency = time_calls([&](size_t batch) { package.forward(batches[batch]); }, sizes, timing,
                         ranks, package.tables().topology().serving);
  };
  const ShardResult sharded = with_package(
      *this, ranks.has_batch(workload.options.topology.serving, true), read_batches, time);
  if (ranks.rank() != 0) return kExitSuccess;
  if (shared.json) {
    JsonWriter json = begin_report(sharded);
    write_latency(latency, json);
    fmt::print("{}", json.end().finish());
  } else {
    fmt::print("Sharded     {}\n", describe_sharding(sharded));
    fmt::print("Latency     {}\n", describe_latency(latency));
    fmt::print("Throughput  {:.0f} samples/s\n", latency.samples_per_second);
  }
  return kExitSuccess;
}

}  // namespace shardwright::cli
