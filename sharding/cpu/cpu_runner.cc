#include "shardwright/sharding/cpu/cpu_runner.h"

#include <utility>

#include "shardwright/sharding/cpu/output_dist.h"
#include "shardwright/sharding/lookup/output_buffers.h"

namespace shardwright {

CpuRunner::CpuRunner(const LookupPlan& plan, const Context& context, StatsRegistry& registry)
    : Runner(plan, registry), plan_(plan), context_(context), input_dist_(plan, bound()) {
  if (context.weights != nullptr) in_place_.emplace(plan, *context.weights);
}

Outputs CpuRunner::forward(const Batch& batch, const GpuCall& /*call*/) {
  Outputs outputs{plan_.layout};
  const OutputLayout& layout = *outputs.layout;
  bound().bind(batch);
  matrices_.clear();
  outputs.matrices.reserve(layout.matrices.size());
  for (size_t m = 0; m < layout.matrices.size(); ++m) {
    OutputTensor& tensor = outputs.matrices.emplace_back(OutputTensor{
        context_.output_pool.matrix(layout.dtype, bound().rows_of(m), layout.matrices[m].columns)});
    if (layout.matrices[m].is_sequence) tensor.lengths = bound().sequence_lengths(m);
    matrices_.push_back(tensor.values.view);
  }
  outputs.skipped_ids = look_up();
  return outputs;
}

int64_t CpuRunner::forward_into(const Batch& batch, std::span<const MutableTensorView> matrices,
                                const GpuCall& /*call*/) {
  bound().bind(batch);
  matrices_.clear();
  check_output_buffers(matrices, *plan_.layout, bound(), DeviceId{});
  // The kernels write whole rows, so a buffer with scattered columns is filled by way of a copy.
  std::vector<std::pair<Tensor, MutableTensorView>> staged;
  for (const MutableTensorView& view : matrices) {
    if (!view.rows_are_contiguous()) {
      staged.emplace_back(context_.output_pool.matrix(view.type, view.rows(), view.columns()),
                          view);
    }
    matrices_.push_back(view.rows_are_contiguous() ? view : staged.back().first.view);
  }
  const int64_t skipped_ids = look_up();
  for (const auto& [copy, view] : staged) copy_elements(copy.view, view);
  return skipped_ids;
}

std::vector<int64_t> CpuRunner::output_rows(const Batch& batch, const GpuCall& /*call*/) {
  bound().bind(batch);
  return bound().output_rows();
}

int64_t CpuRunner::look_up() {
  Executor& executor = *context_.options.executor;
  ShardClient* const client = context_.client;
  // A bad batch must not reach other ranks. Without any, the lookups check ids as they read them.
  const int64_t bad_ids =
      client != nullptr ? bound().count_bad_ids() : in_place_->run(bound(), matrices_, executor);
  if (bad_ids > 0 && context_.options.bad_ids == BadIds::kError) bound().refuse_bad_id();

  if (client != nullptr) {
    input_dist_.start();
    for (bool is_first = true, is_last = false; !is_last; is_first = false) {
      const MicroBatch micro_batch = input_dist_.next(*client);
      ShardClient::Pending responses = client->send(micro_batch);
      is_last = micro_batch.is_last;
      const auto look_up_own = [&](Deadline deadline) {
        const DeadlineScope scope(deadline);
        if (is_first && in_place_) in_place_->run(bound(), matrices_, executor);
      };
      // A call that is alone overlaps its own lookups with its own transfer, and otherwise with the
      // next call's.
      const bool hands_over_first = is_last && client->has_waiting_calls();
      if (!hands_over_first) look_up_own(client->deadline());
      responses.wait();
      if (is_last) {
        const Deadline deadline = client->release();
        if (hands_over_first) look_up_own(deadline);
      }
      assemble(input_dist_, matrices_, executor);
      input_dist_.drop_responses();
    }
  }
  counters().count_ids(bound(), bad_ids);
  return bad_ids;
}

}  // namespace shardwright
