#include "shardwright/tests/planner/problems.h"

#include <utility>

#include "shardwright/core/random.h"
#include "shardwright/planner/cost_model.h"

namespace shardwright {
namespace {

using enum ShardingType;

template <typename T>
T one_of(Random& random, std::initializer_list<T> values) {
  return values.begin()[random.between(0, std::ssize(values) - 1)];
}

Constraints random_constraints(Random& random, int world_size) {
  Constraints constraints;
  if (random.chance(0.15)) {
    constraints.colocate = "group";
  } else if (random.chance(0.5)) {
    constraints.sharding_types.emplace();
    for (const ShardingType type : {kTableWise, kColumnWise, kRowWise, kReplicated}) {
      if (random.chance(0.6)) constraints.sharding_types->push_back(type);
    }
  }
  if (random.chance(0.15)) {
    constraints.ranks.emplace();
    for (int rank = 0; rank < world_size; ++rank) {
      if (random.chance(0.7)) constraints.ranks->push_back(rank);
    }
  }
  if (random.chance(0.7)) constraints.min_partition = one_of(random, {3, 4, 6});
  return constraints;
}

TableConfig random_table(Random& random, int64_t most_rows, int world_size) {
  TableConfig table{.num_embeddings = random.between(1, most_rows),
                    .embedding_dim = one_of(random, {4, 7, 8, 12, 16, 64, 66, 72}),
                    .pooling = random.chance(0.15) ? Pooling::kMean : Pooling::kSum,
                    .data_type = one_of(random, {DataType::kInt8, DataType::kInt8, DataType::kInt4,
                                                 DataType::kFp16}),
                    .is_weighted = random.chance(0.2),
                    .pooling_factors = {one_of(random, {0.0, 0.5, 1.0, 3.0, 20.0, 45.0})},
                    .constraints = random_constraints(random, world_size)};
  if (table.embedding_dim > 16) table.constraints.min_partition.reset();
  if (random.chance(0.1)) table.pooling_factors.push_back(2);
  if (random.chance(0.1))
    table.num_embeddings_post_pruning = random.between(1, table.num_embeddings);
  return table;
}

void limit_memory(Random& random, TestProblem& problem) {
  Topology& topology = problem.topology;
  const auto costs = make_cost_model(problem.options.cost_model, topology, problem.model);
  double bytes = 0;
  for (const TableConfig& table : problem.model.modules[0].tables) {
    const Block whole{.rows = table.rows(), .columns = table.embedding_dim};
    bytes += static_cast<double>(costs->shard_cost(table, kTableWise, whole).bytes);
  }
  const int sizes = random.chance(0.3) ? topology.world_size : 1;
  for (int i = 0; i < sizes; ++i) {
    topology.memory_bytes.push_back(
        static_cast<int64_t>(bytes / topology.world_size * (0.9 + 1.3 * random.unit())));
  }
}

}  // namespace

TableConfig sized_table(std::string name, int64_t megabytes, Constraints constraints) {
  return {.name = std::move(name),
          .num_embeddings = megabytes * 15'625,
          .embedding_dim = 60,
          .constraints = std::move(constraints)};
}

Constraints only(ShardingType type) { return {.sharding_types = std::vector{type}}; }

Model model_of(std::vector<TableConfig> tables, int64_t batch_size) {
  return complete_model({{{.tables = std::move(tables)}}, batch_size});
}

Topology cpu_ranks(int world_size, int64_t megabytes) {
  Topology topology{.world_size = world_size};
  if (megabytes > 0) topology.memory_bytes.push_back(megabytes * kMegabyte);
  return complete_topology(topology);
}

Topology gpu_ranks(int world_size) {
  return complete_topology({.world_size = world_size,
                            .compute_device = DeviceType::kCuda,
                            .serving = Serving::kPerRank});
}

TestProblem random_problem(uint64_t seed, int64_t most_rows) {
  Random random(seed);
  const int world_size = one_of(random, {1, 2, 2, 2, 3, 3, 3, 4});
  TestProblem problem;
  problem.options.cost_model =
      random.chance(0.3) ? CostModelKind::kTorchRec : CostModelKind::kInference;
  problem.options.torchrec_compatible = random.chance(0.15);
  problem.topology = complete_topology({
      .world_size = world_size,
      .local_world_size = random.chance(0.3) ? 2 : 0,
      .compute_device = one_of(random, {DeviceType::kCpu, DeviceType::kCuda}),
      .serving = static_cast<Serving>(random.between(0, 3)),
      .output_dtype = random.chance(0.2) ? ScalarType::kFloat16 : ScalarType::kFloat32,
      // Low fixed costs make cuts pay even in tables this small, and a tiny cache makes them miss.
      .costs = {.shard_ns = 0.1,
                .miss_ns = 5,
                .cache_mb = 0.001,
                .intra_host_message_us = one_of(random, {0.0, 0.01}),
                .inter_host_message_us = 0},
  });

  std::vector<TableConfig> tables(random.between(1, 5));
  for (size_t t = 0; t < tables.size(); ++t) {
    tables[t] =
        t > 0 && random.chance(0.2) ? tables[t - 1] : random_table(random, most_rows, world_size);
    tables[t].name = std::to_string(t);
  }
  if (random.chance(0.15)) {
    tables[0].constraints.sharding_types.reset();
    tables[0].constraints.ranks.reset();
    const auto rank = static_cast<int>(random.between(0, world_size - 1));
    problem.options.pinned = ShardingPlan{{{.table = "0", .ranks = {rank}}}};
  }
  problem.model = model_of(std::move(tables), one_of(random, {1, 4}));
  if (random.chance(0.75)) limit_memory(random, problem);
  return problem;
}

}  // namespace shardwright
