#include "shardwright/server/capacity/dense_cost.h"

#include <algorithm>
#include <chrono>
#include <vector>

#include "shardwright/core/batch_shape.h"
#include "shardwright/core/error.h"
#include "shardwright/inference/package.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/server/model/batching.h"

namespace shardwright::server {
namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr int64_t kMostSamplesTimed = 16'384;

// Tables of the same widths, in which any id finds one of a few made-up rows.
ShardedModel stand_in_for(Model model) {
  for (ModuleConfig& module : model.modules) {
    for (TableConfig& table : module.tables) {
      table.num_embeddings = 16;
      table.num_embeddings_post_pruning.reset();
      table.tied_to.reset();
      table.constraints = {};
      table.id_map.reset();
    }
  }
  return shard_quant_model(model, RandomWeights(model, 0),
                           {.runtime = {.bad_ids = BadIds::kSkip, .threads = 1}})
      .model;
}

double total_bytes(std::span<const DenseTensor> tensors) {
  double bytes = 0;
  for (const DenseTensor& tensor : tensors) bytes += static_cast<double>(tensor.size_bytes);
  return bytes;
}

DenseCost measure(const std::filesystem::path& package, const Model& tables) {
  const DenseModel dense(package);
  const ShardedModel stand_in = stand_in_for(tables);
  const std::vector<OutputSpec> specs = dense.outputs_of(stand_in.model());
  std::vector<Outputs> looked_up;
  const auto forward = [&](const ModelInputs& inputs) {
    return dense.forward(inputs, stand_in.model(), [&](size_t lookup, const Batch& batch) {
      if (lookup == looked_up.size())
        looked_up.push_back(stand_in.select(specs[lookup]).forward(batch));
      return looked_up[lookup];
    });
  };

  ModelInputs inputs = dense.example_inputs();
  const int64_t wanted = std::min(tables.batch_size, kMostSamplesTimed);
  const int64_t in_example = count_samples(inputs);
  const bool has_offsets = std::ranges::any_of(
      dense.manifest().lookups, [](const PackagedLookup& l) { return l.offsets.has_value(); });
  if (in_example > 0 && wanted >= 2 * in_example && !has_offsets) {
    try {
      const ModelInputs repeated = concat_inputs(std::vector(wanted / in_example, inputs));
      forward(repeated);
      inputs = repeated;
    } catch (const Error& error) {  // The model takes no such batch, so its example is timed.
      if (error.kind() != ErrorKind::kInvalidInput) throw;
      looked_up.clear();
    }
  }

  const std::vector<DenseTensor> outputs = forward(inputs);
  std::vector<double> times_ms;
  for (const auto end = Clock::now() + Milliseconds(500);
       times_ms.size() < 5 || Clock::now() < end;) {
    const Clock::time_point start = Clock::now();
    forward(inputs);
    times_ms.push_back(Milliseconds(Clock::now() - start).count());
  }
  std::ranges::sort(times_ms);
  const int64_t samples =
      std::max<int64_t>(in_example > 0 ? count_samples(inputs) : outputs.front().rows(), 1);
  const double scale = static_cast<double>(tables.batch_size) / static_cast<double>(samples);
  // A smaller batch saves little of what a call costs anyway, so that time is not scaled down.
  return {times_ms[times_ms.size() / 2] * std::max(scale, 1.0), 0,
          total_bytes(inputs.tensors) * scale, total_bytes(outputs) * scale, samples};
}

}  // namespace

DenseCost dense_cost(const std::optional<std::filesystem::path>& package, const Model& tables,
                     std::optional<double> stated_ms) {
  DenseCost cost =
      package && !stated_ms ? measure(*package, tables) : DenseCost{stated_ms.value_or(0)};
  if (package)
    cost.file_bytes =
        static_cast<int64_t>(std::filesystem::file_size(*package / kPackageDenseFile));
  return cost;
}

}  // namespace shardwright::server
