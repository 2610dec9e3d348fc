#include "shardwright/sharding/remote/remote_tables.h"

#include <utility>

#include "shardwright/sharding/cpu/cpu_runner.h"

namespace shardwright {

constexpr int64_t kMostKeptBytes = int64_t{2} << 20;

struct RemoteTables::Workspace {
  explicit Workspace(const RemoteTables& tables)
      : runner(tables.plan_, {nullptr, tables.options_, nullptr, *tables.output_pool_},
               tables.registry_) {}

  CpuRunner runner;
};

RemoteTables::RemoteTables(const PlacedCheckpoint& checkpoint, const OutputSpec& spec,
                           std::optional<int> nearest_rank, RuntimeOptions options)
    : options_(std::move(options)),
      plan_(std::make_shared<const ShardMap>(map_shards(
                checkpoint.model, checkpoint.version.topology, checkpoint.version.placement,
                checkpoint.has_remapping, /*is_one_process=*/false)),
            std::make_shared<const OutputLayout>(
                lay_out_outputs(*checkpoint.model, spec, checkpoint.version.topology.output_dtype)),
            {.rank = nearest_rank.value_or(checkpoint.version.topology.world_size),
             .is_remote = true}),
      default_weights_(*checkpoint.model, layout()),
      output_pool_(std::make_shared<OutputPool>(layout().matrices.size())),
      registry_(*checkpoint.model) {}

RemoteTables::~RemoteTables() = default;

template <typename Body>
auto RemoteTables::with_workspace(const Batch& batch, const Body& body) const {
  std::unique_ptr<Workspace> workspace;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    workspace = std::move(idle_.back());
    idle_.pop_back();
  }
  if (!workspace) workspace = std::make_unique<Workspace>(*this);
  std::optional<Batch> copy;
  auto result = body(workspace->runner, *default_weights_.add_to(batch, copy));
  // Many calls run at once, and each workspace keeps the buffers of its largest batch.
  if (workspace->runner.buffer_bytes() > kMostKeptBytes) return result;
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(workspace));
  return result;
}

Outputs RemoteTables::forward(const Batch& batch, ShardClient& client) const {
  return with_workspace(batch, [&](CpuRunner& runner, const Batch& weighted) {
    runner.send_through(client);
    return runner.forward(weighted, {});
  });
}

std::vector<int64_t> RemoteTables::output_rows(const Batch& batch) const {
  return with_workspace(batch, [&](CpuRunner& runner, const Batch& weighted) {
    return runner.output_rows(weighted, {});
  });
}

}  // namespace shardwright
