#include "shardwright/sharding/cuda/gpu_runner.h"

#include <mutex>
#include <optional>

#include "shardwright/core/error.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/sharding/cuda/gpu_request.h"
#include "shardwright/sharding/cuda/local_client.h"
#include "shardwright/sharding/lookup/output_buffers.h"

namespace shardwright {
namespace {

cuda::Faults* deferred_faults_of(const GpuRank& rank) {
  return reinterpret_cast<cuda::Faults*>(rank.deferred_faults.get());
}

}  // namespace

// One call's checked batch, and where its faults go.
class GpuRunner::Call {
 public:
  Call(GpuRunner& runner, const Batch& given, const GpuCall& call)
      : home(runner.ranks_.home_of(given)),
        index(home.number - runner.ranks_.all().front().number),
        plan(runner.plans_[index]),
        in_flight(runner.ranks_.calls_in_flight(), std::defer_lock),
        stream(home.gpu.stream(call.stream)),
        is_captured(stream->is_capturing()),
        is_deferred(is_captured || runner.options_.gpu.defer_errors),
        scratch(*stream),
        batch(runner.plans_.front(), given, runner.bound(), *stream),
        in_group_(runner.group_ != nullptr) {
    if (is_captured && in_group_) {
      refuse("a call in a group of processes cannot be captured in a CUDA graph");
    }
    if (is_captured && home.tasks->caches() != nullptr) {
      refuse(
          "a call cannot be captured in a CUDA graph if shards spill to the host, because their "
          "caches are filled on another stream; rank {} has such a shard",
          home.number);
    }
    if (plan.sent.empty()) return;
    if (is_captured) {
      refuse(
          "a call that needs other ranks cannot be captured in a CUDA graph, because the size of "
          "its messages depends on the batch; rank {} has a shard that rank {} lacks",
          plan.sent.front()->set().rank, home.number);
    }
    in_flight.lock();
  }

  void start() {
    if (is_deferred && in_group_) {
      earlier_faults_ = scratch.bytes(sizeof(cuda::Faults));
      copy_faults(earlier_faults_, home.deferred_faults.get());
    }
    batch.copy_to_gpu(is_deferred ? deferred_faults_of(home)
                                  : own_faults.emplace(home.fault_records, *stream).get());
  }

  // For a call that will be made again, and would report its faults twice.
  void take_back_faults() const {
    if (earlier_faults_ != nullptr) copy_faults(home.deferred_faults.get(), earlier_faults_);
    stream->synchronize();
  }

  GpuRank& home;
  const int index;  // Of the home, among this process's ranks.
  const LookupPlan& plan;
  std::unique_lock<Semaphore> in_flight;
  const std::shared_ptr<cuda::Stream> stream;
  const bool is_captured;
  const bool is_deferred;
  cuda::Scratch scratch;
  GpuBatch batch;
  std::optional<cuda::BorrowedFaults> own_faults;  // Unless it is deferred.

 private:
  void copy_faults(std::byte* to, std::byte* from) const {
    const int gpu = home.gpu.id().index;
    stream->copy({gpu, to}, {gpu, from}, sizeof(cuda::Faults));
  }

  const bool in_group_;
  std::byte* earlier_faults_ = nullptr;
};

GpuRunner::GpuRunner(const std::deque<LookupPlan>& plans, const Version& version,
                     const RuntimeOptions& options, ShardClient* group, StatsRegistry& registry)
    : Runner(plans.front(), registry),
      plans_(plans),
      version_(version),
      options_(options),
      ranks_(*version.weights->gpus()),
      group_(group) {
  if (group != nullptr) return;
  for (const LookupPlan& plan : plans)
    small_calls_.emplace_back(plan, ranks_.at(*plan.caller.rank));
}

void GpuRunner::look_up(Call& call, std::span<const MutableTensorView> matrices) const {
  const cuda::ReloadGuard guard = call.home.guard_for(call.is_captured);
  if (group_ == nullptr && small_calls_[call.index].can_take(call.batch, matrices)) {
    return small_calls_[call.index].launch(call.batch, matrices, guard, *call.stream);
  }
  call.batch.scan(call.scratch);
  GpuRequest request(call.plan, *call.home.tasks, call.batch, matrices, call.scratch);
  GpuInputDist input_dist(call.plan, request.checks(), call.batch, call.scratch);
  LocalClient local(version_, call.home, call.scratch);
  ShardClient& client = group_ != nullptr ? *group_ : local;
  input_dist.pack(client, [&](int64_t bytes) {
    return group_ != nullptr ? call.scratch.bytes(bytes) : local.allocate(bytes);
  });
  // A group's back end has streams of its own, which wait for no other.
  if (group_ != nullptr) call.stream->synchronize();
  try {
    for (const MicroBatch& micro_batch : input_dist.micro_batches()) {
      ShardClient::Pending responses = client.send(micro_batch);
      if (&micro_batch == input_dist.micro_batches().data()) request.look_up_in_place(guard);
      responses.wait();
    }
  } catch (const RestartRequest&) {
    call.take_back_faults();
    throw;
  }
  request.finish(input_dist);
}

int64_t GpuRunner::run(const Batch& batch, const GpuCall& given, const Provide& provide) {
  Call call(*this, batch, given);
  const std::vector<MutableTensorView> matrices = provide(bound(), *call.stream);
  call.start();
  look_up(call, matrices);
  if (call.is_deferred) {
    counters().count_unseen_ids();
    return 0;
  }

  const cuda::Faults faults = call.own_faults->take();
  if (is_error(faults)) call.batch.refuse_faults();
  const auto skipped_ids = static_cast<int64_t>(faults.bad_ids);
  if (skipped_ids > 0) call.batch.fetch_whole();  // The kernels do not count by table.
  if (call.batch.is_measured()) {
    counters().count_ids(call.batch.bound(), skipped_ids);
  } else {
    counters().count_unseen_ids();
  }
  return skipped_ids;
}

bool GpuRunner::is_error(const cuda::Faults& faults) const {
  return faults.malformed != 0 || (faults.bad_ids > 0 && options_.bad_ids == BadIds::kError);
}

Outputs GpuRunner::forward(const Batch& batch, const GpuCall& call) {
  Outputs outputs{plans_.front().layout};
  const OutputLayout& layout = *outputs.layout;
  outputs.skipped_ids = run(batch, call, [&](const BoundBatch& bound, cuda::Stream& stream) {
    if (!call.allocate && stream.is_capturing()) {
      refuse("a CUDA graph needs outputs that stay where they are; capture forward_into()");
    }
    const auto allocate = [&](ScalarType type, int64_t rows, int64_t columns) {
      return call.allocate ? call.allocate(type, rows, columns)
                           : cuda::allocate_matrix(type, rows, columns, stream);
    };
    std::vector<MutableTensorView> matrices;
    for (size_t m = 0; m < layout.matrices.size(); ++m) {
      OutputTensor& output = outputs.matrices.emplace_back(
          OutputTensor{allocate(layout.dtype, bound.rows_of(m), layout.matrices[m].columns)});
      matrices.push_back(output.values.view);
      if (!layout.matrices[m].is_sequence) continue;
      const Tensor lengths = bound.sequence_lengths(m);
      output.lengths = allocate(ScalarType::kInt64, lengths.view.rows(), 1);
      output.lengths->view.dims = 1;
      cuda::copy_tensor(lengths.view, output.lengths->view, stream);
    }
    return matrices;
  });
  return outputs;
}

int64_t GpuRunner::forward_into(const Batch& batch, std::span<const MutableTensorView> matrices,
                                const GpuCall& call) {
  return run(batch, call, [&](const BoundBatch& bound, cuda::Stream& stream) {
    check_output_buffers(matrices, *plans_.front().layout, bound, stream.gpu().id());
    return std::vector(matrices.begin(), matrices.end());
  });
}

std::vector<int64_t> GpuRunner::output_rows(const Batch& batch, const GpuCall& call) {
  const std::shared_ptr<cuda::Stream> stream = ranks_.home_of(batch).gpu.stream(call.stream);
  return GpuBatch(plans_.front(), batch, bound(), *stream).bound().output_rows();
}

DeviceId GpuRunner::output_device(const Batch& batch) const {
  return {DeviceType::kCuda, gpu_of(batch).value_or(ranks_.all().front().gpu.id().index)};
}

int64_t GpuRunner::check_deferred() {
  int64_t skipped_ids = 0;
  std::optional<cuda::Faults> error;
  for (GpuRank& rank : ranks_.all()) {
    rank.gpu.synchronize();
    const std::lock_guard turn(rank.turn);
    const cuda::Faults faults = cuda::download(deferred_faults_of(rank), 1, *rank.stream).front();
    if (is_error(faults)) {
      error = error.value_or(faults);
      rank.clear_deferred_faults();
      continue;
    }
    // Without an error nothing is cleared, so a call that is under way loses nothing.
    skipped_ids += static_cast<int64_t>(faults.bad_ids - rank.counted_bad_ids);
    rank.counted_bad_ids = faults.bad_ids;
  }
  if (error) refuse_deferred(*error);
  return skipped_ids;
}

void GpuRunner::refuse_deferred(const cuda::Faults& faults) const {
  if ((faults.malformed & cuda::Faults::kStaleGraph) != 0) {
    refuse("a CUDA graph was replayed after a reload, and looked nothing up; capture it again");
  }
  if ((faults.malformed & cuda::Faults::kLengths) != 0) {
    refuse("in an earlier batch, the lengths or offsets did not add up to the ids");
  }
  if ((faults.malformed & cuda::Faults::kInverseIndex) != 0) {
    refuse("in an earlier batch, inverse_indices named a bag that its key did not have");
  }
  if (faults.malformed != 0) {
    refuse("in an earlier batch, a bag had more ids than position weights (max_feature_lengths)");
  }
  const ModelOutput& output = plans_.front().layout->outputs.at(faults.output);
  const TableShards& table = plans_.front().map->tables[output.table];
  refuse(
      "in an earlier batch, feature {}, bag {}: id {} is outside {}, whose ids are 0 to {}, or -1 "
      "for none ({} in all)",
      in_quotes(table.table.config->feature_names[output.feature]), faults.bag, faults.id,
      table.table.label(), table.ids.last_id(),
      counted(static_cast<int64_t>(faults.bad_ids), "bad id"));
}

}  // namespace shardwright
