#include "shardwright/inference/calibration/probes.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <string>
#include <utility>

#include "shardwright/planner/cost_model.h"
#include "shardwright/quant/checkpoint_names.h"

namespace shardwright {
namespace {

// A quantized checkpoint of one repeated byte. As fp16 or fp32 it is an ordinary number, on which
// arithmetic takes its usual time.
class FilledWeights final : public WeightSource {
 public:
  explicit FilledWeights(const Model& model) {
    for (const TableRef table : list_tables(model)) {
      const TableConfig& config = *table.config;
      tensors_[table_prefixes(table).front() + kWeightSuffix] = {
          ScalarType::kUInt8,
          {config.rows(), checkpoint_row_bytes(config.type(), config.embedding_dim)}};
    }
  }

  std::string origin() const override { return "a probe's weights"; }

  std::vector<std::string> names() const override {
    std::vector<std::string> names(tensors_.size());
    std::ranges::transform(tensors_, names.begin(), [](const auto& entry) { return entry.first; });
    return names;
  }

  std::optional<TensorInfo> find(const std::string& name) const override {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? std::nullopt : std::optional(found->second);
  }

  void read_rows(const std::string& name, int64_t /*begin*/, int64_t count,
                 std::byte* out) const override {
    std::memset(out, 0x3c, count * tensors_.at(name).shape[1]);
  }

 private:
  std::map<std::string, TensorInfo> tensors_;
};

// 25 such tables are far larger than a cache.
int64_t many_rows(int64_t dim, DataType type = DataType::kInt8) {
  return std::min<int64_t>(16'000'000 / row_bytes(type, dim), 600'000);
}

}  // namespace

Model Probe::model() const {
  std::vector<TableConfig> configs(tables, {.num_embeddings = rows,
                                            .embedding_dim = dim,
                                            .data_type = type,
                                            .pooling_factors = {pooling_factor}});
  for (int t = 0; t < tables; ++t) configs[t].name = "t" + std::to_string(t);
  return complete_model({{{.tables = std::move(configs)}}, batch_size});
}

Placement Probe::placement() const {
  const TableConfig table{.num_embeddings = rows, .embedding_dim = dim};
  const ShardingType sharding = row_wise ? ShardingType::kRowWise : ShardingType::kTableWise;
  Placement placed;
  for (int t = 0; t < tables; ++t) {
    std::vector<int> ranks = {only_rank.value_or(t % topology.world_size)};
    if (row_wise) ranks.push_back((t + 1) % topology.world_size);
    placed.push_back({sharding, even_shards(table, sharding, ranks)});
  }
  return placed;
}

ShardedModel Probe::load(const RuntimeOptions& options) const {
  const Model made = model();
  return ShardedModel::load(made, topology, to_plan(made, topology, placement()),
                            FilledWeights(made), options);
}

double Probe::predicted_ms(const CostConstants& costs) const {
  const Model made = model();
  Topology priced = topology;
  priced.costs = costs;
  return estimate_placement(*make_cost_model(CostModelKind::kInference, priced, made), made,
                            topology.world_size, placement())
      .predicted_ms;
}

std::vector<Probe> lookup_probes() {
  std::vector<Probe> probes;
  // Neighbours differ in width and size, so that a busy spell on the machine skews no constant.
  for (const double pooling_factor : {1, 6, 40}) {
    for (const int64_t dim : {8, 128, 16, 64, 32, 256}) {
      for (const int64_t rows : {int64_t{500}, many_rows(dim) / 10, many_rows(dim)}) {
        probes.push_back({.rows = rows, .dim = dim, .pooling_factor = pooling_factor});
      }
    }
    for (const DataType type : {DataType::kInt4, DataType::kFp16}) {
      probes.push_back({.rows = pooling_factor == 6 ? many_rows(96, type) : 500,
                        .dim = 96,
                        .type = type,
                        .pooling_factor = pooling_factor,
                        .batch_size = 64});
    }
    probes.push_back({.dim = 32, .pooling_factor = pooling_factor, .row_wise = true});
    for (const auto& [dim, batch_size] : {std::pair(16, 1), {128, 1}, {64, 8}}) {
      probes.push_back({.tables = 61,
                        .rows = 20'000,
                        .dim = dim,
                        .pooling_factor = pooling_factor,
                        .batch_size = batch_size});
    }
    // A small batch has too few ids to hide its misses behind each other.
    for (const auto& [dim, batch_size] : {std::pair(32, 1), {128, 2}, {16, 24}, {96, 24}}) {
      probes.push_back({.rows = many_rows(dim),
                        .dim = dim,
                        .pooling_factor = pooling_factor,
                        .batch_size = batch_size});
    }
    probes.push_back({.tables = 201,
                      .rows = 2000,
                      .dim = 64,
                      .pooling_factor = pooling_factor / 2,
                      .batch_size = 768});
  }
  return probes;
}

std::vector<Probe> gpu_lookup_probes() {
  std::vector<Probe> probes;
  for (const double pooling_factor : {1, 6, 40}) {
    // One or two million ids in each batch.
    const int64_t samples = pooling_factor == 1 ? 32'768 : pooling_factor == 6 ? 8192 : 2048;
    const auto add = [&](int64_t rows, int64_t dim, DataType type = DataType::kInt8) -> Probe& {
      return probes.emplace_back(
          Probe{.rows = rows,
                .dim = dim,
                .type = type,
                .pooling_factor = pooling_factor,
                .batch_size = samples,
                .topology = complete_topology({.compute_device = DeviceType::kCuda})});
    };
    for (const int64_t dim : {8, 128, 32, 256}) {
      for (const int64_t rows : {int64_t{500}, many_rows(dim)}) add(rows, dim);
    }
    for (const DataType type : {DataType::kInt4, DataType::kFp16})
      add(many_rows(96, type), 96, type);
    for (const int64_t batch_size : {2, 256}) {
      Probe& many_tables = add(2000, 64);
      many_tables.tables = 201;
      many_tables.batch_size = batch_size;
    }
  }
  return probes;
}

std::vector<Probe> message_probes(int world_size, int local_world_size, DeviceType device) {
  const Probe base{.tables = static_cast<int>(round_up(16, world_size)),
                   .dim = 64,
                   .topology = complete_topology({.world_size = world_size,
                                                  .local_world_size = local_world_size,
                                                  .compute_device = device,
                                                  .serving = Serving::kPerRank})};
  std::vector<Probe> probes;
  const auto add = [&](int64_t samples_on_16_tables, double pooling_factor) -> Probe& {
    Probe& probe = probes.emplace_back(base);
    probe.batch_size = ceil_div(samples_on_16_tables * 16, base.tables);
    probe.pooling_factor = pooling_factor;
    return probe;
  };
  for (const double pooling_factor : {1, 24}) {
    for (const int64_t samples : {1, 1024, 16, 4096, 192}) add(samples, pooling_factor);
    add(512, 2 * pooling_factor).row_wise = true;
    for (const int64_t samples : {1, 4})
      add(samples, pooling_factor).tables += static_cast<int>(round_up(160, world_size));
  }
  // Bags of one id come back as stored rows. These are the shortest that come back pooled.
  for (const int64_t samples : {2, 256, 2048}) add(samples, 2);
  for (const int64_t samples : {2, 512}) add(samples, 3).rows = many_rows(base.dim) / 2;
  // The others then mix both kinds of link. Here only rank 1, on its own host, answers rank 0.
  if (local_world_size > 1 && local_world_size < world_size) {
    for (const int64_t samples : {512, 2048}) {
      Probe& near = add(samples, 1);
      near.only_rank = 1;
      near.topology.serving = Serving::kFrontEnd;
    }
  }
  return probes;
}

}  // namespace shardwright
