#include "shardwright/sharding/sharded_model.h"

#include <algorithm>
#include <mutex>

#include "shardwright/core/error.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/sharding/bound_batch.h"
#include "shardwright/sharding/device/gpu_runner.h"
#include "shardwright/sharding/group/group.h"
#include "shardwright/sharding/local_runner.h"
#include "shardwright/sharding/output_buffers.h"
#include "shardwright/sharding/output_pool.h"
#include "shardwright/sharding/resident_source.h"
#include "shardwright/sharding/schedule.h"

namespace shardwright {
namespace {

// What one call works with. Its size follows the number of tables, not the batch.
struct Workspace {
  explicit Workspace(const Schedule& schedule) : batch(schedule), runner(schedule) {}

  BoundBatch batch;
  LocalRunner runner;
  std::vector<MutableTensorView> matrices;
  std::unique_ptr<Workspace> next;  // While idle.
};

}  // namespace

class ShardedModel::Engine {
 public:
  Engine(std::shared_ptr<const ResidentWeights> weights, const OutputSpec& spec,
         Topology engine_topology, RuntimeOptions engine_options,
         std::shared_ptr<Group> engine_group = nullptr)
      : topology(std::move(engine_topology)),
        options(std::move(engine_options)),
        group(std::move(engine_group)),
        schedule([&] {
          OutputLayout layout = lay_out_outputs(weights->model(), spec, topology.output_dtype);
          return make_schedule(std::move(weights), std::move(layout));
        }()),
        routes(group && !schedule.weights->gpus() ? make_routes(schedule, group->route_options())
                                                  : Routes{}),
        output_pool(std::make_shared<OutputPool>(schedule.layout->matrices.size() *
                                                 std::min(topology.max_in_flight, 64))) {
    if (schedule.weights->gpus()) on_gpus.emplace(schedule, topology, options, group.get());
  }

  // Lends a workspace, bound to a batch, for as long as it lives.
  class Call {
   public:
    Call(Engine& engine, const Batch& batch)
        : workspace_(engine.take().release(), Return{&engine}) {
      workspace_->batch.bind(batch);
      workspace_->matrices.clear();
    }

    Workspace* operator->() const { return workspace_.get(); }

   private:
    struct Return {
      Engine* engine;
      void operator()(Workspace* workspace) const { engine->put_back(workspace); }
    };

    std::unique_ptr<Workspace, Return> workspace_;
  };

  // Binds the batch, has `provide(call)` list the matrices to write, and fills them. Returns the
  // number of skipped ids.
  template <typename Provide>
  int64_t run(const Batch& batch, const Provide& provide) {
    if (!group) {
      const Call call(*this, batch);
      provide(call);
      return accept(call, look_up_at_hand(call));
    }
    std::optional<Call> call;
    int64_t bad_ids = 0;
    try {
      provide(call.emplace(*this, batch));
      bad_ids = accept(*call, (*call)->batch.count_bad_ids());
    } catch (...) {
      group->sit_out(std::current_exception());
      throw;
    }
    group->look_up({routes, (*call)->batch, (*call)->matrices, [&] { look_up_at_hand(*call); }});
    return bad_ids;
  }

  const Topology topology;
  const RuntimeOptions options;
  const std::shared_ptr<Group> group;  // Null if this process holds every rank.
  Schedule schedule;                   // Fixed once the routes are made.
  const Routes routes;
  const std::shared_ptr<OutputPool> output_pool;
  std::optional<const GpuRunner> on_gpus;  // If set, it takes every call.

 private:
  // Returns the number of bad ids that it met.
  int64_t look_up_at_hand(const Call& call) const {
    return call->runner.run(call->batch, call->matrices, *options.executor);
  }

  int64_t accept(const Call& call, int64_t bad_ids) const {
    if (bad_ids > 0 && options.bad_ids == BadIds::kError) call->batch.refuse_bad_id();
    return bad_ids;
  }

  std::unique_ptr<Workspace> take() {
    const std::lock_guard lock(mutex_);
    if (!idle_) return std::make_unique<Workspace>(schedule);
    return std::exchange(idle_, std::move(idle_->next));
  }

  void put_back(Workspace* workspace) {
    const std::lock_guard lock(mutex_);
    workspace->next = std::move(idle_);
    idle_.reset(workspace);
  }

  std::mutex mutex_;
  std::unique_ptr<Workspace> idle_;
};

ShardedModel ShardedModel::load(Model model, Topology topology, const ShardingPlan& plan,
                                const WeightSource& source, const RuntimeOptions& options) {
  RuntimeOptions runtime = options;
  if (!runtime.executor) runtime.executor = make_thread_pool(options.threads);
  const auto kept = [&] {  // Not the progress callback, which may refer to the caller's stack.
    return RuntimeOptions{.bad_ids = runtime.bad_ids,
                          .executor = runtime.executor,
                          .group = runtime.group,
                          .gpu = runtime.gpu};
  };
  if (options.group.communicator) {
    const LoadedRank rank = load_rank(std::move(model), std::move(topology), plan, source, runtime);
    return ShardedModel(std::make_shared<Engine>(rank.weights, OutputSpec{}, rank.topology, kept(),
                                                 std::make_shared<Group>(rank, runtime)));
  }
  model = complete_model(std::move(model));
  topology = topology_for_plan(std::move(topology), plan);
  const Placement placement = place_plan(model, topology, plan);
  auto weights = std::make_shared<const ResidentWeights>(
      std::move(model), topology, placement, source,
      ResidentWeights::LoadOptions{*runtime.executor, options.load_progress}, options.gpu);
  return ShardedModel(
      std::make_shared<Engine>(std::move(weights), OutputSpec{}, std::move(topology), kept()));
}

Outputs ShardedModel::forward(const Batch& batch, const GpuCall& on_gpu) const {
  if (engine_->on_gpus) return engine_->on_gpus->forward(batch, on_gpu);
  Outputs outputs{engine_->schedule.layout};
  outputs.skipped_ids = engine_->run(batch, [&](const Engine::Call& call) {
    const std::vector<OutputMatrix>& matrices = layout().matrices;
    outputs.matrices.reserve(matrices.size());
    for (size_t m = 0; m < matrices.size(); ++m) {
      OutputTensor& tensor =
          outputs.matrices.emplace_back(OutputTensor{engine_->output_pool->matrix(
              layout().dtype, call->batch.rows_of(m), matrices[m].columns)});
      if (matrices[m].is_sequence) tensor.lengths = call->batch.sequence_lengths(m);
      call->matrices.push_back(tensor.values.view);
    }
  });
  return outputs;
}

int64_t ShardedModel::forward_into(const Batch& batch, std::span<const MutableTensorView> matrices,
                                   const GpuCall& on_gpu) const {
  if (engine_->on_gpus) return engine_->on_gpus->forward_into(batch, matrices, on_gpu);
  // The kernels write whole rows, so a buffer with scattered columns is filled by way of a copy.
  std::vector<std::pair<Tensor, MutableTensorView>> staged;
  const int64_t skipped_ids = engine_->run(batch, [&](const Engine::Call& call) {
    check_output_buffers(matrices, layout(), call->batch, DeviceId{});
    for (const MutableTensorView& view : matrices) {
      if (!view.rows_are_contiguous()) {
        staged.emplace_back(engine_->output_pool->matrix(view.type, view.rows(), view.columns()),
                            view);
      }
      call->matrices.push_back(view.rows_are_contiguous() ? view : staged.back().first.view);
    }
  });
  for (const auto& [copy, view] : staged) copy_elements(copy.view, view);
  return skipped_ids;
}

void ShardedModel::sit_out() const {
  if (engine_->group) engine_->group->sit_out(nullptr);
}

void ShardedModel::stop() const {
  if (engine_->group) engine_->group->leave();
}

void ShardedModel::serve() const {
  if (engine_->group && topology().serving != Serving::kFrontEnd) {
    refuse("serve() needs front_end serving, but the topology's is {}", topology().serving);
  }
  stop();
}

std::vector<int64_t> ShardedModel::output_rows(const Batch& batch, const GpuCall& on_gpu) const {
  if (engine_->on_gpus) return engine_->on_gpus->output_rows(batch, on_gpu);
  const Engine::Call call(*engine_, batch);
  std::vector<int64_t> rows(layout().matrices.size());
  for (size_t m = 0; m < rows.size(); ++m) rows[m] = call->batch.rows_of(m);
  return rows;
}

DeviceId ShardedModel::output_device(const Batch& batch) const {
  return engine_->on_gpus ? engine_->on_gpus->output_device(batch) : DeviceId{};
}

int64_t ShardedModel::check_deferred() const {
  return engine_->on_gpus ? engine_->on_gpus->check_deferred() : 0;
}

ShardedModel ShardedModel::select(const OutputSpec& spec) const {
  return ShardedModel(std::make_shared<Engine>(engine_->schedule.weights, spec, topology(),
                                               engine_->options, engine_->group));
}

const OutputLayout& ShardedModel::layout() const { return *engine_->schedule.layout; }

const Model& ShardedModel::model() const { return engine_->schedule.weights->model(); }

const Topology& ShardedModel::topology() const { return engine_->topology; }

const std::vector<int64_t>& ShardedModel::rank_bytes() const {
  return engine_->schedule.weights->rank_bytes();
}

std::shared_ptr<const WeightSource> ShardedModel::weights() const {
  if (engine_->group && topology().world_size > 1) {
    refuse("the model's weights are spread over {} processes; start from its checkpoint",
           topology().world_size);
  }
  return as_weight_source(engine_->schedule.weights);
}

}  // namespace shardwright
