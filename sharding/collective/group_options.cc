#include "shardwright/sharding/types/group_options.h"

#include "shardwright/comm/communicator.h"
#include "shardwright/core/error.h"

namespace shardwright {
namespace {

class NoWeights final : public WeightSource {
 public:
  std::string origin() const override { return "a rank that was given no weights"; }
  std::vector<std::string> names() const override { return {}; }
  std::optional<TensorInfo> find(const std::string& /*name*/) const override { return {}; }
  void read_rows(const std::string& name, int64_t /*begin*/, int64_t /*count*/,
                 std::byte* /*out*/) const override {
    refuse("{} has no tensor {}", origin(), in_quotes(name));
  }
};

}  // namespace

bool GroupOptions::reads_weights() const {
  return !communicator || !source_rank || *source_rank == communicator->rank();
}

void check_group_options(const GroupOptions& group) {
  const int ranks = group.communicator->world_size();
  if (group.source_rank && (*group.source_rank < 0 || *group.source_rank >= ranks)) {
    refuse("the source rank is {}, but the ranks are 0 to {}", *group.source_rank, ranks - 1);
  }
  if (group.wire_dtype && !is_output_type(*group.wire_dtype)) {
    refuse("the wire type is {}, but must be fp32, fp16 or bf16", *group.wire_dtype);
  }
}

Topology topology_for_group(Topology topology, const GroupOptions& group) {
  if (!group.communicator) return topology;
  const int ranks = group.communicator->world_size();
  if (topology.world_size != 0 && topology.world_size != ranks) {
    refuse("the world size is {}, but the group has {}", topology.world_size,
           counted(ranks, "rank"));
  }
  topology.world_size = ranks;
  if (topology.serving == Serving::kLocal) topology.serving = Serving::kPerRank;
  return topology;
}

const WeightSource& no_weights() {
  static const NoWeights kNone;
  return kNone;
}

}  // namespace shardwright
