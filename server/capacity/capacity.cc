#include "shardwright/server/capacity/capacity.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "shardwright/core/error.h"
#include "shardwright/core/limits.h"
#include "shardwright/core/plan_check.h"
#include "shardwright/inference/rollout_plan.h"
#include "shardwright/planner/merged_ties.h"
#include "shardwright/planner/planner.h"
#include "shardwright/planner/report/phrases.h"
#include "shardwright/planner/world_size.h"
#include "shardwright/server/capacity/query_work.h"
#include "shardwright/server/runtime/memory_needs.h"

namespace shardwright::server {
namespace {

constexpr double kMostQps = 1e12;
constexpr int kMostWorldSizesTried = 24;
// A small machine cannot give its servers all that they may take under overload.
constexpr int64_t kLeastMemoryOverServers = 8;

void check_question(const Topology& topology, const PlannerOptions& options,
                    const CapacityQuestion& question) {
  if (!(question.qps > 0 && question.qps <= kMostQps))
    refuse("qps is {}, but must be above 0 and at most {}", question.qps, kMostQps);
  if (!(question.p99_ms > 0 && std::isfinite(question.p99_ms)))
    refuse("p99_ms is {}, but must be above 0", question.p99_ms);
  if (!(question.dense.ms >= 0 && std::isfinite(question.dense.ms)))
    refuse("dense_ms is {}, but must be at least 0", question.dense.ms);
  if (question.cores < 1 || question.cores > kMaxCores)
    refuse("cores is {}, but must be from 1 to {}", question.cores, kMaxCores);
  if (!within(question.spare_replicas, kMaxReplicas - 1))
    refuse("spare_replicas is {}, but must be from 0 to {}", question.spare_replicas,
           kMaxReplicas - 1);
  if (recorded_topology(topology).memory_bytes.size() != 1)
    refuse("capacity needs the memory of a machine, as one size for all of them");
  if (options.cost_model == CostModelKind::kTorchRec || options.previous)
    refuse("capacity plans afresh for our own servers, so it takes no cost model or previous plan");
}

class CapacityPlanner {
 public:
  CapacityPlanner(const Model& model, const Topology& machine, const PlannerOptions& options,
                  const CapacityQuestion& question)
      : model_(model), machine_(recorded_topology(machine)), options_(options) {
    machine_.local_world_size = 0;
    machine_.serving = Serving::kLocal;
    result_.question = question;
    result_.batch_size = model.batch_size;
    result_.memory_bytes = machine_.memory_bytes[0];
  }

  Capacity run() && {
    try_world_sizes();
    if (plans_.empty()) {
      result_.has_room_for_reload = false;
      try_world_sizes();
      result_.warnings.emplace_back(
          "no plan leaves room for two versions, so a roll-out needs a rolling restart");
    }
    if (plans_.empty()) fail_on_memory();
    const std::optional<Sizing> sizing = size_fleet(result_.layouts, result_.question);
    if (!sizing) fail_on_latency();
    if (sizing->replicas > kMaxReplicas) {
      fail(ErrorKind::kNoPlan,
           "no fleet meets the target; the load limits it: it needs {} replicas, and the limit is "
           "{}",
           sizing->replicas, kMaxReplicas);
    }
    adopt(*sizing);
    return std::move(result_);
  }

 private:
  // On a GPU machine the memory is the GPU's, and the processes are elsewhere.
  int64_t wanted_server_bytes(int world_size) const {
    if (machine_.compute_device == DeviceType::kCuda) return 0;
    const int64_t process = process_bytes(Limits().buffer_bytes);
    return world_size > 1 ? 2 * process + kUpdateBytes : process;
  }

  int64_t server_bytes(int world_size) const {
    if (machine_.compute_device == DeviceType::kCuda) return 0;
    return std::min(wanted_server_bytes(world_size),
                    result_.memory_bytes / kLeastMemoryOverServers) +
           dense_layer_bytes(result_.question.dense.file_bytes);
  }

  // What one version may take.
  Topology topology_on(int world_size) const {
    Topology topology = machine_;
    topology.world_size = world_size;
    topology.memory_bytes = {std::max<int64_t>(result_.memory_bytes - server_bytes(world_size), 0)};
    return complete_topology(result_.has_room_for_reload ? with_half_the_memory(topology)
                                                         : topology);
  }

  PlannerOptions options_on(int world_size) const {
    PlannerOptions options = options_;
    options.cost_model = world_size > 1 ? CostModelKind::kFleet : CostModelKind::kInference;
    return options;
  }

  // Of two or more, and without spilling.
  std::optional<int> fewest_ranks() const {
    Topology topology = topology_on(2);
    topology.local_world_size = 0;
    topology.spill = Spill::kNone;
    return planning::search_world_sizes(searched(), topology, options_on(2), 2).found;
  }

  const Model& searched() const { return merged_ ? merged_->model : model_; }

  void try_world_size(int world_size) {
    const Topology topology = topology_on(world_size);
    if (!planning::can_plan(searched(), topology, options_on(world_size))) return;
    PlanResult planned = plan_model(model_, topology, options_on(world_size));
    if (!planned.plan) return;
    result_.layouts.push_back(query_work(
        model_, topology, place_plan(model_, topology, *planned.plan), result_.question.dense));
    plans_.push_back(std::move(planned));
  }

  // More ranks take more work in all. They are tried while they could still take fewer machines or,
  // if no fleet is fast enough yet, while they make a query faster.
  void try_world_sizes() {
    const CapacityQuestion& question = result_.question;
    if (question.world_size) return try_world_size(*question.world_size);
    try_world_size(1);
    const std::optional<int> in_memory = fewest_ranks();
    const bool may_spill = machine_.spill != Spill::kNone;
    if (!in_memory && !may_spill) return;
    int slower_in_a_row = 0;
    int size = may_spill ? 2 : *in_memory;
    for (int tries = 0; tries < kMostWorldSizesTried && size <= kMaxWorldSize; ++tries) {
      const std::optional<Sizing> best = size_fleet(result_.layouts, question);
      if (best && int64_t{size} * (1 + question.spare_replicas) >= best->machines()) return;
      const double before_ms = least_p99_ms();
      try_world_size(size);
      slower_in_a_row = least_p99_ms() < before_ms || size < in_memory ? 0 : slower_in_a_row + 1;
      if (slower_in_a_row == 3) return;
      const int next = size + std::max(size / (size < in_memory ? 1 : 4), 1);
      size = size < in_memory ? std::min(next, *in_memory) : next;
    }
  }

  double idle_p99_ms(const QueryWork& work) const {
    const int cores = result_.question.cores;
    return Replica{work, cores, work.is_on_gpu ? 1 : cores}.p99_ms(0);
  }

  double least_p99_ms() const {
    double least = std::numeric_limits<double>::infinity();
    for (const QueryWork& work : result_.layouts) least = std::min(least, idle_p99_ms(work));
    return least;
  }

  [[noreturn]] void fail_on_memory() const {
    const int size = result_.question.world_size.value_or(2);
    const PlanResult tried = plan_model(model_, topology_on(size), options_on(size));
    fail(ErrorKind::kNoPlan,
         "no fleet meets the target; memory limits it. A machine has {}, of which its servers take "
         "{}. On {}, {}",
         format_bytes(result_.memory_bytes), format_bytes(server_bytes(size)),
         counted(size, "rank"), describe_no_plan(tried));
  }

  [[noreturn]] void fail_on_latency() const {
    const QueryWork work = std::ranges::min(
        result_.layouts, {}, [&](const QueryWork& each) { return idle_p99_ms(each); });
    const double protocol_ms = work.protocol_ms + work.shard_call_ms + work.network_ms;
    const double lookup_ms = work.lookup_ms / (work.is_on_gpu ? 1 : result_.question.cores);
    const char* limit = work.dense_ms >= std::max(protocol_ms, lookup_ms) ? "the dense layers"
                        : lookup_ms >= protocol_ms                        ? "the lookups"
                                                                          : "messages";
    fail(
        ErrorKind::kNoPlan,
        "no fleet meets the target; {} limit it. Even idle, the fastest fleet ({}) has a p99 of "
        "{}: a query takes {} in the dense layers, {} in lookups and {} in messages. More machines "
        "would not help; allow more time, or send smaller batches than {}",
        limit, counted(work.ranks, "rank"), format_time(idle_p99_ms(work)),
        format_time(work.dense_ms), format_time(lookup_ms), format_time(protocol_ms),
        model_.batch_size);
  }

  void adopt(const Sizing& sizing) {
    const Replica& replica = sizing.replica;
    const int ranks = replica.work.ranks;
    PlanResult& planned = plans_[sizing.layout];
    result_.sizing = sizing;
    result_.plan = *std::move(planned.plan);
    result_.plan.fleet = {static_cast<int>(sizing.replicas),
                          ranks > 1 ? static_cast<int>(sizing.machines()) : 0, replica.cores,
                          replica.threads, std::floor(replica.front_end_share() * 100) / 100};
    result_.server_bytes = server_bytes(ranks);
    result_.shard_bytes =
        std::ranges::max(result_.plan.estimate->ranks, {}, &RankEstimate::bytes).bytes;
    std::ranges::move(planned.warnings, std::back_inserter(result_.warnings));
    if (wanted_server_bytes(ranks) > result_.memory_bytes / kLeastMemoryOverServers) {
      result_.warnings.push_back(fmt::format(
          "under overload a machine's servers may take {}, but only an eighth of its memory is set "
          "aside for them; lower --buffer-memory in `serve` and `manifests`",
          format_bytes(wanted_server_bytes(ranks))));
    }
    list_extrapolated(replica);
  }

  void list_extrapolated(const Replica& replica) {
    const auto add = [&](bool applies, std::string part) {
      if (applies) result_.extrapolated.push_back(std::move(part));
    };
    const DenseCost& dense = result_.question.dense;
    const bool spills = std::ranges::any_of(
        result_.plan.tables, [](const TableSharding& table) { return !table.storage.empty(); });
    add(!machine_.costs.id_ns, "lookups, by the default costs and not those of `calibrate`");
    add(!machine_.costs.request_us, "the server's own work, as measured on another machine");
    add(dense.timed_samples != 0 && dense.timed_samples != model_.batch_size,
        fmt::format("the dense layers, from a batch of {}", dense.timed_samples));
    add(replica.cores > 1, "cores that are each as fast as one alone");
    add(replica.work.ranks > 1, "the network, and shard servers on machines of their own");
    add(spills, "reads of rows that spill, counted as work");
    add(replica.work.is_on_gpu, "everything on the GPU");
    if (dense.ms == 0) {
      result_.warnings.emplace_back(
          "no dense layers are counted, so answers are the lookups' outputs; give a package, or "
          "dense_ms");
    }
  }

  const Model& model_;
  Topology machine_;
  const PlannerOptions& options_;
  const std::optional<planning::MergedTies> merged_ = planning::merge_ties(model_, options_);
  std::vector<PlanResult> plans_;  // By layout.
  Capacity result_;
};

}  // namespace

double Capacity::p99_ms() const {
  return sizing.replica.p99_ms(question.qps / static_cast<double>(live_replicas()));
}

double Capacity::most_qps() const {
  return sizing.replica.most_qps(question.p99_ms) * static_cast<double>(live_replicas());
}

// Of fleets with equally many machines, the one with the fewest ranks and threads.
std::optional<Sizing> size_fleet(const std::vector<QueryWork>& layouts,
                                 const CapacityQuestion& question) {
  std::optional<Sizing> best;
  for (size_t layout = 0; layout < layouts.size(); ++layout) {
    const int most_threads = layouts[layout].is_on_gpu ? 1 : question.cores;
    for (int threads = 1;; threads = std::min(2 * threads, most_threads)) {
      const Replica replica{layouts[layout], question.cores, threads};
      if (const double qps = replica.most_qps(question.p99_ms); qps > 0) {
        const auto needed = static_cast<int64_t>(std::min(std::ceil(question.qps / qps), kMostQps));
        const Sizing sizing{layout, replica, needed + question.spare_replicas};
        if (!best || sizing.machines() < best->machines()) best = sizing;
      }
      if (threads == most_threads) break;
    }
  }
  return best;
}

Capacity plan_capacity(const Model& model, const Topology& topology, const PlannerOptions& options,
                       const CapacityQuestion& question) {
  check_planner_options(options);
  check_question(topology, options, question);
  return CapacityPlanner(model, topology, options, question).run();
}

}  // namespace shardwright::server
