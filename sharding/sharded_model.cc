#include "shardwright/sharding/sharded_model.h"

#include <algorithm>
#include <functional>
#include <mutex>

#include "sharding/selection.h"
#include "shardwright/comm/round.h"
#include "shardwright/core/error.h"
#include "shardwright/core/fork.h"
#include "shardwright/core/interrupt.h"
#include "shardwright/sharding/collective/collective_client.h"
#include "shardwright/sharding/collective/load_rank.h"
#include "shardwright/sharding/cpu/cpu_shard_service.h"
#include "shardwright/sharding/cuda/gpu_shard_service.h"
#include "shardwright/sharding/lookup/default_weights.h"
#include "shardwright/sharding/store/resizing.h"

namespace shardwright {
namespace {

// What all the handles of one model share.
struct SharedState : std::enable_shared_from_this<SharedState> {
  SharedState(Version first, int64_t stated_row_alignment, RuntimeOptions runtime)
      : options(std::move(runtime)),
        live(std::move(first), stated_row_alignment),
        registry(live.model()),
        group(join_group()) {}

  std::unique_ptr<CollectiveClient> join_group() {
    if (!options.group.communicator) return nullptr;
    const auto make_service = [this](const Version& version) -> std::unique_ptr<ShardService> {
      const int rank = options.group.communicator->rank();
      if (version.weights->gpus() != nullptr)
        return std::make_unique<GpuShardService>(version, rank);
      return std::make_unique<CpuShardService>(version, rank, *options.executor);
    };
    return std::make_unique<CollectiveClient>(live, options, make_service);
  }

  ChangeReport reload(const ReloadRequest& request) {
    require_usable();
    if (group) return group->reload(request);
    const std::lock_guard lock(changing);
    const std::shared_ptr<const Version> old = live.current();
    RuntimeOptions runtime = options;
    runtime.load_progress = request.progress;
    ShardingPlan plan = request.plan.value_or(old->plan());
    const std::shared_ptr<const WeightSource> source = request.open(options, live.model());
    LoadInputs inputs = live.reload_inputs(*old, plan, *source);
    plan =
        resize(inputs, count_embeddings(inputs.model, *source), request.plan.has_value(), options);
    auto next = std::make_shared<const Version>(load_version(std::move(inputs), runtime));
    const Pins::Exclusion unpinned(live.pins(), options.pin_timeout);
    check_interrupt();
    return live.replace(std::move(next));
  }

  void require_usable() const {
    if (!left_behind) return;
    fail(
        ErrorKind::kUnavailable,
        "this process was forked from the one that sharded the model, and {} cannot be used across "
        "a fork; shard the model in this process, or start it with spawn",
        group ? "a process group" : "CUDA");
  }

  void after_fork() {
    std::construct_at(&changing);
    // It is never destroyed here, since that would wait for threads that this process lacks.
    if (group || live.topology().compute_device != DeviceType::kCpu)
      left_behind = weak_from_this().lock();
  }

  const RuntimeOptions options;
  LiveWeights live;
  StatsRegistry registry;
  std::mutex changing;                            // A group has its own way to order changes.
  const std::unique_ptr<CollectiveClient> group;  // Null if this process holds every rank.
  std::shared_ptr<SharedState> left_behind;       // Itself, in a child that cannot use it.
  const ForkHandler fork_handler{[this] { after_fork(); }};
};

}  // namespace

class ShardedModel::Engine {
 public:
  Engine(std::shared_ptr<SharedState> state, const OutputSpec& spec)
      : shared(std::move(state)),
        live(shared->live),
        group(shared->group.get()),
        selection(std::make_shared<Selection>(
            Selection::Context{live, shared->options, shared->registry, group}, spec)) {
    shared->require_usable();
    live.add_user(selection);
    selection->lend();  // So that the first request finds it ready.
  }

  // Runs body(runner) on one version of the weights, and counts it. In a group the body is run
  // again if another rank changes the weights first.
  template <typename Body>
  void request(const Body& body) const {
    shared->require_usable();
    const LiveWeights::Clock::time_point start = LiveWeights::Clock::now();
    const auto attempt = [&] {
      const Selection::Loan workspace = selection->lend();
      body(*workspace->runner);
      workspace->runner->counters().count_request(LiveWeights::Clock::now() - start);
    };
    try {
      if (group != nullptr) return group->run(std::cref(attempt));
      const PhaseFairMutex::ReadLock reading(live.weights_mutex());
      attempt();
    } catch (...) {
      shared->registry.count_failed_request();
      throw;
    }
  }

  const std::shared_ptr<SharedState> shared;
  LiveWeights& live;
  CollectiveClient* const group;
  const std::shared_ptr<Selection> selection;
  const DefaultWeights default_weights{live.model(), *selection->layout()};
};

ShardedModel ShardedModel::load(Model model, Topology topology, const ShardingPlan& plan,
                                const WeightSource& source, const RuntimeOptions& options) {
  RuntimeOptions runtime = options;
  if (!runtime.executor) runtime.executor = make_thread_pool(options.threads);
  const int64_t row_alignment = topology.row_alignment;
  const auto load_one = options.group.communicator ? load_rank : load_version;
  Version first = load_one({std::move(model), std::move(topology), plan, source}, runtime);
  runtime.load_progress = nullptr;  // It may refer to the caller's stack.
  return ShardedModel(std::make_shared<Engine>(
      std::make_shared<SharedState>(std::move(first), row_alignment, std::move(runtime)),
      OutputSpec{}));
}

Outputs ShardedModel::forward(const Batch& batch, const GpuCall& on_gpu) const {
  Outputs outputs;
  std::optional<Batch> copy;
  engine_->request([&](Runner& runner) {
    outputs = runner.forward(*engine_->default_weights.add_to(batch, copy), on_gpu);
  });
  return outputs;
}

int64_t ShardedModel::forward_into(const Batch& batch, std::span<const MutableTensorView> matrices,
                                   const GpuCall& on_gpu) const {
  int64_t skipped_ids = 0;
  std::optional<Batch> copy;
  engine_->request([&](Runner& runner) {
    skipped_ids =
        runner.forward_into(*engine_->default_weights.add_to(batch, copy), matrices, on_gpu);
  });
  return skipped_ids;
}

Snapshot ShardedModel::pin() const {
  engine_->shared->require_usable();
  return Snapshot(engine_->live.pins().pin());
}

ChangeReport ShardedModel::update_rows(std::string_view table, const TensorView& ids,
                                       const TensorView& rows) const {
  const TableUpdate update{table, ids, rows};
  return apply_update({&update, 1});
}

ChangeReport ShardedModel::apply_update(std::span<const TableUpdate> tables) const {
  engine_->shared->require_usable();
  std::vector<RowUpdate> updates;
  const std::exception_ptr error = error_of([&] {
    for (const auto& [table, ids, rows] : tables)
      updates.push_back(quantize_update(model(), table, ids, rows));
  });
  if (engine_->group != nullptr) return engine_->group->update_rows(updates, error);
  if (error) std::rethrow_exception(error);

  const std::lock_guard lock(engine_->shared->changing);
  StagedRows staged(*engine_->live.current()->weights);
  int64_t pruned_ids = 0;
  for (const RowUpdate& update : updates) pruned_ids += staged.add(update);
  staged.finish();
  const Pins::Exclusion unpinned(engine_->live.pins(), engine_->shared->options.pin_timeout);
  check_interrupt();
  ChangeReport report = engine_->live.write(staged);
  report.pruned_ids = pruned_ids;
  return report;
}

ChangeReport ShardedModel::reload(const std::filesystem::path& checkpoint,
                                  const std::optional<ShardingPlan>& plan,
                                  const ProgressCallback& progress) const {
  return engine_->shared->reload({.checkpoint = checkpoint, .plan = plan, .progress = progress});
}

ChangeReport ShardedModel::reload(const WeightSource& source,
                                  const std::optional<ShardingPlan>& plan,
                                  const ProgressCallback& progress) const {
  return engine_->shared->reload({.source = &source, .plan = plan, .progress = progress});
}

ServingStats ShardedModel::stats() const {
  ServingStats stats = engine_->shared->registry.read();
  engine_->live.add_to(stats);
  return stats;
}

bool ShardedModel::may_wait() const {
  return engine_->group != nullptr || topology().compute_device != DeviceType::kCpu ||
         engine_->live.current()->weights->reads_files();
}

void ShardedModel::sit_out() const {
  if (engine_->group != nullptr && !engine_->shared->left_behind) engine_->group->sit_out();
}

void ShardedModel::stop() const {
  if (engine_->group != nullptr && !engine_->shared->left_behind) engine_->group->leave();
}

void ShardedModel::serve() const {
  if (engine_->group != nullptr && topology().serving != Serving::kFrontEnd) {
    refuse("serve() needs front_end serving, but the topology's is {}", topology().serving);
  }
  stop();
}

std::vector<int64_t> ShardedModel::output_rows(const Batch& batch, const GpuCall& on_gpu) const {
  std::optional<Batch> copy;
  return engine_->selection->lend()->runner->output_rows(
      *engine_->default_weights.add_to(batch, copy), on_gpu);
}

DeviceId ShardedModel::output_device(const Batch& batch) const {
  if (topology().compute_device == DeviceType::kCpu) return {};
  return engine_->selection->lend()->runner->output_device(batch);
}

int64_t ShardedModel::check_deferred() const {
  if (topology().compute_device == DeviceType::kCpu) return 0;
  engine_->shared->require_usable();
  const PhaseFairMutex::ReadLock reading(engine_->live.weights_mutex());
  return engine_->selection->lend()->runner->check_deferred();
}

ShardedModel ShardedModel::select(const OutputSpec& spec) const {
  return ShardedModel(std::make_shared<Engine>(engine_->shared, spec));
}

const OutputLayout& ShardedModel::layout() const { return *engine_->selection->layout(); }

const Model& ShardedModel::model() const { return engine_->live.model(); }

const Topology& ShardedModel::topology() const { return engine_->live.topology(); }

ShardingPlan ShardedModel::plan() const { return engine_->live.current()->plan(); }

std::vector<int64_t> ShardedModel::rank_bytes() const {
  return engine_->live.current()->weights->rank_bytes();
}

std::shared_ptr<const WeightSource> ShardedModel::weights() const {
  if (engine_->group != nullptr && topology().world_size > 1) {
    refuse("the model's weights are spread over {} processes; start from its checkpoint",
           topology().world_size);
  }
  return engine_->live.view();
}

}  // namespace shardwright
