// Uses the C++ library as release 4dfff6c documents it: program FOLDER

#include <filesystem>
#include <iostream>
#include <thread>

#include <fmt/format.h>

#include "shardwright/comm/communicator.h"
#include "shardwright/comm/threads/thread_group.h"
#include "shardwright/core/batch.h"
#include "shardwright/core/batch_ops.h"
#include "shardwright/core/executor.h"
#include "shardwright/formats/batch_file.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/memory_weights.h"
#include "shardwright/inference/quantize.h"
#include "shardwright/inference/shard.h"
#include "shardwright/planner/planner.h"
#include "shardwright/planner/report/html_report.h"
#include "shardwright/planner/report/text_report.h"
#include "shardwright/planner/review.h"
#include "shardwright/sharding/device/gpu_call.h"
#include "shardwright/sharding/group_options.h"
#include "shardwright/sharding/outputs.h"
#include "shardwright/sharding/sharded_model.h"
#include "shardwright/sharding/stats.h"

namespace sw = shardwright;

namespace {

void show(const char* title, const sw::TensorView& values) {
  std::cout << title;
  for (int64_t i = 0; i < values.size(); ++i) {
    std::cout << fmt::format(" {:.3f}",
                             float_at(values, i / values.columns(), i % values.columns()));
  }
  std::cout << '\n';
}

void run(const std::filesystem::path& folder) {
  const sw::Model config = sw::read_config(folder / "config.json").model;
  const sw::Batch batch = sw::read_batch(folder / "batch.safetensors");
  const sw::ShardOptions options{.sharding_plan = sw::read_plan(folder / "plan.json"),
                                 .runtime = {sw::BadIds::kSkip, 0, sw::make_thread_pool(2)}};
  const auto [model, plan] = sw::shard_quant_model(folder / "model.safetensors", options);
  std::cout << plan.world_size << ' ' << model.model().modules[0].tables.size() << '\n';
  show("history", model.forward(batch, sw::GpuCall{}).at("ebc/history").values);

  const sw::ShardedModel grouped = model.select({.groups = {{"both", {"history", "user"}}}});
  const sw::Tensor out = sw::Tensor::matrix(sw::ScalarType::kFloat32, 1, 8);
  const sw::Batch bad = sw::make_batch({{"user", {{3}}}, {"history", {{2, 99}}}});
  std::cout << grouped.forward_into(bad, {&out.view, 1}) << '\n';
  show("grouped", out.view);

  const sw::ChangeReport change =
      model.update_rows("user", sw::view_of(std::vector<int64_t>{7}), out.view.slice_columns(0, 4));
  show("updated", model.forward(batch).at("user").values);
  const sw::SafetensorsFile split(folder / "split.safetensors");
  std::cout << change.version << ' ' << model.reload(split).version << ' ' << model.stats().requests
            << ' ' << model.stats().tables[1].skipped_ids << '\n';

  std::vector<std::jthread> ranks;
  for (const std::shared_ptr<sw::Transport>& transport : sw::make_thread_group(3)) {
    ranks.emplace_back([&, transport] {
      sw::ShardOptions own{.topology = {.serving = sw::Serving::kFrontEnd},
                           .sharding_plan = options.sharding_plan};
      own.runtime.group.communicator = std::make_shared<sw::Communicator>(sw::Backends{transport});
      const sw::ShardedModel part = sw::shard_quant_model(config, split, own).model;
      if (transport->rank() != 0) return part.serve();
      show("group", part.forward(batch).matrices[0].values.view);
      part.stop();
    });
  }
}

}  // namespace

int main(int /*count*/, char** arguments) {
  try {
    run(arguments[1]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
