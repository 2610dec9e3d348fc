// The engine: a model's shards in memory, and lookups in them. One process holds all ranks, or each
// rank is a process of a group; docs/processes.md describes that, and docs/cuda.md ranks on GPUs.

#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "shardwright/core/batch.h"
#include "shardwright/core/enum_names.h"
#include "shardwright/core/executor.h"
#include "shardwright/core/model.h"
#include "shardwright/core/plan.h"
#include "shardwright/core/progress.h"
#include "shardwright/core/topology.h"
#include "shardwright/core/weight_source.h"
#include "shardwright/sharding/device/gpu_call.h"
#include "shardwright/sharding/group_options.h"
#include "shardwright/sharding/outputs.h"
#include "shardwright/sharding/stats.h"
#include "shardwright/sharding/types/runtime_options.h"

namespace shardwright {

// Keeps a model's weights as they are, until it and all its copies have been dropped. Any thread
// may drop it.
class Snapshot {
 public:
  Snapshot() = default;

 private:
  friend class ShardedModel;
  explicit Snapshot(std::shared_ptr<const void> pin) : pin_(std::move(pin)) {}

  std::shared_ptr<const void> pin_;
};

// The arguments of update_rows() for one table.
struct TableUpdate {
  std::string_view table;
  TensorView ids;
  TensorView rows;
};

// A handle: copies share the weights, which are freed with the last of them. Every method may be
// called from many threads at once. A call that throws leaves the model ready for the next.
//
// In a group, every rank calls load(). Each forward() or forward_into() is then one turn, and every
// other rank must take that turn too: with one of those, sit_out(), serve() or stop(). A refused
// batch still takes its turn. Only one rank needs to call update_rows() or reload(). The others
// join in during their next turn.
class ShardedModel {
 public:
  // Completes and validates the model, the topology and the plan, and only then loads the shards
  // from `source`, which is not needed afterwards. Files that hold spilled or mapped rows stay
  // open.
  static ShardedModel load(Model model, Topology topology, const ShardingPlan& plan,
                           const WeightSource& source, const RuntimeOptions& options = {});

  // Keys may come in any order. Extra ones are ignored. The batch is never written to.
  Outputs forward(const Batch& batch, const GpuCall& on_gpu = {}) const;

  // Writes to the caller's memory instead: one view for each of layout().matrices, such as a column
  // slice of a larger matrix. They must not overlap. Returns the number of skipped ids. If it
  // throws for a bad id, the views hold no meaningful values.
  int64_t forward_into(const Batch& batch, std::span<const MutableTensorView> matrices,
                       const GpuCall& on_gpu = {}) const;

  // Makes several calls, through any handles, see one version: updates and reloads wait until the
  // snapshot is dropped. In a group, the version is fixed by the first batch after this call.
  [[nodiscard]] Snapshot pin() const;

  // The next four change the weights for every handle, while requests go on; docs/serving.md has
  // the rules. A request sees one version throughout. If they throw, nothing has changed on any
  // rank. Changes are made one at a time.

  // Replaces rows of a table, named "<module path>/<table>" or by a name that is unique. `ids` is
  // an int32 or int64 vector, and `rows` fp32, fp16 or bf16 [ids, dim], on any device. Of several
  // rows for one id, the last counts.
  ChangeReport update_rows(std::string_view table, const TensorView& ids,
                           const TensorView& rows) const;
  // The same for several tables, as one version.
  ChangeReport apply_update(std::span<const TableUpdate> tables) const;

  // Loads new weights for model() beside the old ones, and swaps them in. The plan stays unless
  // another is given, for the same world size, or tables with other numbers of rows need another.
  // CUDA graphs must be captured anew.
  ChangeReport reload(const std::filesystem::path& checkpoint,
                      const std::optional<ShardingPlan>& plan = {},
                      const ProgressCallback& progress = {}) const;
  ChangeReport reload(const WeightSource& source, const std::optional<ShardingPlan>& plan = {},
                      const ProgressCallback& progress = {}) const;

  // It does not delay any request.
  ServingStats stats() const;

  // For calls on GPUs that did not wait: those under GpuOptions::defer_errors, and replays of a
  // CUDA graph. Waits for the GPUs, and throws if any batch since the last check was bad. Otherwise
  // it returns the number of ids skipped since then.
  int64_t check_deferred() const;

  // Whether a call may wait for other ranks, a disk or a GPU, however small its batch.
  bool may_wait() const;

  // Takes a turn without a batch. Outside a group, these three do nothing.
  void sit_out() const;

  // Answers the other ranks until every one has called stop() or serve(). Afterwards batches are
  // refused, and the communicator is free. Under front_end, dropping the model stops it too.
  void stop() const;

  // stop() for a rank that never has batches. It needs front_end serving, under which the wait for
  // a request may be of any length.
  void serve() const;

  // The rows that each of layout().matrices would have for this batch.
  std::vector<int64_t> output_rows(const Batch& batch, const GpuCall& on_gpu = {}) const;
  // Where they would lie.
  DeviceId output_device(const Batch& batch) const;

  // The same weights, with other outputs or another arrangement of them. Do this once, not per
  // call.
  ShardedModel select(const OutputSpec& spec) const;

  const OutputLayout& layout() const;
  // As it is serving. The reference outlasts a reload.
  const Model& model() const;
  const Topology& topology() const;
  // The plan that is serving, with every shard stated, and what each rank holds under it.
  ShardingPlan plan() const;
  std::vector<int64_t> rank_bytes() const;

  // The weights as an unsplit quantized checkpoint, to save or to shard anew. Read it under
  // model(), which states every table's type. It is of one version: it keeps that alive through a
  // reload, and throws if it is read after an update of its rows. Refused in a group of several
  // ranks, where no process has them all.
  std::shared_ptr<const WeightSource> weights() const;

 private:
  class Engine;

  explicit ShardedModel(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}

  std::shared_ptr<Engine> engine_;
};

}  // namespace shardwright
