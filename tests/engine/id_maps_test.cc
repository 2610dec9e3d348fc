// Raw ids, updates of several tables, and tables that grow, in every way of serving.

#include <atomic>
#include <numeric>

#include "shardwright/core/batch_ops.h"
#include "shardwright/core/id_index.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/inference/memory_weights.h"
#include "shardwright/inference/quantize.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/verify.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/expect_unsharded.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/random_problem.h"
#include "shardwright/tests/support/scratch_folder.h"
#include "tests/engine/ways.h"

namespace shardwright {
namespace {

using enum ShardingType;
using Ids = std::vector<int64_t>;

class RawIds : public testing::TestWithParam<Way> {
 protected:
  // Runs body(rank, model) on the ranks that have batches. Returns the misses of all processes.
  static int64_t serve(const Model& model, const WeightSource& weights, const ShardingPlan& plan,
                       const std::function<void(int, const ShardedModel&)>& body,
                       const std::function<void(ShardOptions&)>& adjust = {}) {
    std::atomic<int64_t> misses = 0;
    run_processes(GetParam(), [&](int rank, ShardOptions options) {
      options.sharding_plan = plan;
      if (adjust) adjust(options);
      const ShardedModel sharded = shard_quant_model(model, weights, options).model;
      if (rank < GetParam().callers()) body(rank, sharded);
      sharded.stop();
      for (const TableStats& table : sharded.stats().tables) misses += table.missed_ids;
    });
    return misses;
  }
};

INSTANTIATE_TEST_SUITE_P(, RawIds, testing::ValuesIn(every_way()),
                         testing::PrintToStringParamName());

IdMapConfig draw_id_map(int64_t rows, Random& random) {
  IdMapConfig map{static_cast<IdMapKind>(random.between(0, 3))};
  if (map.kind == IdMapKind::kSorted) map.use_saved_segments = random.chance(0.5);
  if (map.kind == IdMapKind::kKeys) {
    map.first_row = random.between(0, std::min<int64_t>(rows - 1, 2));
    if (random.chance(0.5)) map.miss_row = 0;
  }
  if (map.kind != IdMapKind::kHashed) return map;
  map.max_probe = random.between(1, 40);
  map.disable_fallback = random.chance(0.3);
  map.inference_dispatch_div_train_world_size = random.chance(0.5);
  if (rows < 20) return map;
  map.total_num_buckets = 3;
  map.output_segments = {0, 5, 12, rows};
  if (random.chance(0.5)) map.input_hash_size = 50;
  if (random.chance(0.5)) {
    map.opt_in_prob = 50;
    map.percent_reserved_slots = 20;
  }
  return map;
}

Model draw_mapped_model(Random& random) {
  Model model = draw_model(random);
  for (ModuleConfig& module : model.modules) {
    for (TableConfig& table : module.tables) {
      table.tied_to.reset();
      table.num_embeddings_post_pruning.reset();
      if (random.chance(0.8)) table.id_map = draw_id_map(table.rows(), random);
    }
  }
  model.batch_size = 2;
  return complete_model(model);
}

// A third of the ids become any 64 bits, which a table without a map skips.
Batch draw_raw_batch(const Model& model, Random& random) {
  Batch batch = draw_batch(model, random);
  const Ids edges = {-1, -2, -3, INT64_MAX, INT64_MIN, int64_t{1} << 32};
  Ids ids(batch.values.rows());
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const int64_t wide =
        random.chance(0.5) ? edges[random.between(0, 5)] : static_cast<int64_t>(random.bits());
    ids[i] = random.chance(0.3) ? wide : index_at(batch.values, i);
  }
  if (random.chance(0.7)) batch.values = batch.own(std::move(ids));
  return batch;
}

TEST_P(RawIds, GiveTheRowsOfTorchRecsRulesUnderAnyPlan) {
  const ScratchFolder folder;
  for (int seed = 0; seed < 25; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const Model model = draw_mapped_model(random);
    ShardingPlan plan = draw_plan(model, kRanks, random);
    const RandomWeights weights(model, seed);
    std::optional<SafetensorsFile> file;
    if (seed % 4 == 1) {
      plan = with_spill(model, plan, GetParam().device, random);
      quantize_checkpoint(model, weights, folder / "model", {.threads = 1});
      file.emplace(folder / "model");
    }
    const auto body = [&](int rank, const ShardedModel& sharded) {
      Random own = random.fork(GetParam().serving == Serving::kPerRank ? rank : 0);
      const ShardedModel selected = sharded.select(draw_outputs(model, own));
      const Batch batch = draw_raw_batch(model, own);
      const Outputs outputs = to_host(selected.forward(batch));
      expect_unsharded(model, weights, batch, outputs, reordered_tables(model, plan));
      if (GetParam().is_group()) return;
      // The tensors that it gives back are the same maps.
      expect_unsharded(sharded.model(), *sharded.weights(), batch, outputs,
                       reordered_tables(model, plan));
    };
    serve(model, file ? static_cast<const WeightSource&>(*file) : weights, plan, body,
          [&](ShardOptions& options) {
            options.runtime.files.mmap = seed % 8 == 1 && GetParam().device == DeviceType::kCpu;
            options.runtime.bad_ids = BadIds::kSkip;
            if (GetParam().is_group() && seed % 2 == 0) options.runtime.group.source_rank = 1;
          });
  }
}

// Two tables of dim 4, whose row r is all r. "ids" has a map, and "rows" has none.
struct TwoTables {
  TwoTables(int64_t rows, Ids keys_of_rows, const IdMapConfig& map = {IdMapKind::kKeys})
      : keys(std::move(keys_of_rows)), values(rows * 4) {
    const TableConfig table{
        .num_embeddings = rows, .embedding_dim = 4, .data_type = DataType::kFp32};
    model.modules = {{.tables = {table, table}}};
    model.modules[0].tables[0].name = "ids";
    model.modules[0].tables[0].id_map = map;
    model.modules[0].tables[1].name = "rows";
    model.batch_size = 1;
    for (int64_t row = 0; row < rows; ++row)
      std::fill_n(&values[row * 4], 4, static_cast<float>(row));
    for (const std::string name : {"ids", "rows"})
      weights.add("ebc.embedding_bags." + name + ".weight", matrix(values));
    weights.add("ebc.embedding_bags.ids.weight_id", view_of(keys));
  }

  static TensorView matrix(const std::vector<float>& floats) {
    return TensorView::matrix(view_of(floats).data, ScalarType::kFloat32, std::ssize(floats) / 4,
                              4);
  }

  static ShardingPlan plan(ShardingType type, const std::vector<int>& ranks) {
    return {{{"ebc", "ids", type, ranks}, {"ebc", "rows", type, ranks}}, kRanks};
  }

  // The last column for each of `ids`, and then for row `row` of the other table.
  static std::vector<float> look_up(const ShardedModel& sharded, const Ids& ids, int64_t row = 0) {
    KeyBags raw{"ids"};
    for (const int64_t id : ids) raw.bags.push_back({id});
    const Outputs outputs =
        to_host(sharded.forward(make_batch({raw, {"rows", std::vector(ids.size(), Ids{row})}})));
    std::vector<float> result;
    result.reserve(ids.size() + 1);
    for (int64_t i = 0; i < std::ssize(ids); ++i)
      result.push_back(float_at(outputs.at("ids").values, i, 3));
    result.push_back(float_at(outputs.at("rows").values, 0, 3));
    return result;
  }

  Ids keys;
  std::vector<float> values;
  Model model;
  MemoryWeights weights;
};

using Floats = std::vector<float>;

TEST_P(RawIds, EachMissIsCountedOnceAndOutlastsAReload) {
  const TwoTables two(6, {70, -1, INT64_MAX},
                      {.kind = IdMapKind::kKeys, .first_row = 2, .miss_row = 1});
  for (const ShardingType type : {kColumnWise, kRowWise, kReplicated}) {
    const int64_t misses = serve(two.model, two.weights, TwoTables::plan(type, {1, 2}),
                                 [&](int, const ShardedModel& sharded) {
                                   EXPECT_EQ(TwoTables::look_up(sharded, {INT64_MAX, 5, -1, 70, 0}),
                                             (Floats{4, 1, 3, 2, 1, 0}));
                                   sharded.reload(two.weights);
                                 });
    EXPECT_EQ(misses, 2 * (GetParam().serving == Serving::kPerRank ? kRanks : 1)) << name_of(type);
  }
}

TEST_P(RawIds, AnUpdateAddsKeysAndChangesAllItsTablesOrNone) {
  const TwoTables two(5, {70, 80});
  const auto update = [](const ShardedModel& sharded, const Ids& ids, const Floats& each,
                         int64_t row) {
    Floats rows;
    for (const float value : each) rows.insert(rows.end(), 4, value);
    const Ids other = {row};
    const std::array<TableUpdate, 2> tables = {
        {{"rows", view_of(other), TwoTables::matrix(rows).slice_rows(0, 1)},
         {"ids", view_of(ids), TwoTables::matrix(rows)}}};
    return sharded.apply_update(tables);
  };
  for (const ShardingType type : {kColumnWise, kRowWise, kReplicated}) {
    serve(two.model, two.weights, TwoTables::plan(type, {1, 2}),
          [&](int, const ShardedModel& sharded) {
            EXPECT_EQ(update(sharded, {-9, 80, -1, -9}, {11, 12, 13, 14}, 4).version, 1);
            EXPECT_EQ(TwoTables::look_up(sharded, {-9, 80, -1, 70, 7}, 4),
                      (Floats{14, 12, 13, 0, 0, 11}));
            EXPECT_MENTIONS(refusal([&] { update(sharded, {7, 8}, {21, 22}, 4); }),
                            "id 8 is new, but its id map has no free row");
            EXPECT_MENTIONS(refusal([&] { update(sharded, {7}, {21}, 5); }),
                            "id 5 cannot be updated");
            EXPECT_EQ(TwoTables::look_up(sharded, {7}, 4), (Floats{0, 11}));
            update(sharded, {8}, {31}, 0);
            EXPECT_EQ(TwoTables::look_up(sharded, {8, -9, 7}), (Floats{31, 14, 0, 31}));
          });
  }
}

TEST_P(RawIds, AReloadBringsMoreOrFewerRowsAndTheirMap) {
  const TwoTables small(4, {70, 80});
  const TwoTables large(9, {1, 2, 3, 4, 5, 6, 7, 80, 90});
  for (const ShardingType type : {kColumnWise, kRowWise}) {
    serve(small.model, small.weights, TwoTables::plan(type, {1, 2}),
          [&](int, const ShardedModel& sharded) {
            const Model& before = sharded.model();
            sharded.reload(large.weights);
            EXPECT_EQ(TwoTables::look_up(sharded, {90, 80, 70}, 8), (Floats{8, 7, 0, 8}));
            EXPECT_EQ(sharded.plan().tables[0].sharding_type, type);
            EXPECT_EQ(sharded.model().modules[0].tables[0].num_embeddings, 9);
            EXPECT_EQ(before.modules[0].tables[0].num_embeddings, 4);
            sharded.reload(small.weights);
            EXPECT_EQ(TwoTables::look_up(sharded, {90, 80}, 3), (Floats{0, 1, 3}));
          });
  }
}

TEST_P(RawIds, APlanThatComesWithAReloadIsForTheNewSizes) {
  const TwoTables small(4, {70, 80});
  const TwoTables large(9, {1, 2, 3, 4, 5, 6, 7, 80, 90});
  ShardingPlan plan = TwoTables::plan(kRowWise, {2, 0});
  const int64_t dim = large.model.modules[0].tables[0].embedding_dim;
  plan.tables[0].shards = {{0, 0, 7, dim}, {7, 0, 2, dim}};
  serve(small.model, small.weights, TwoTables::plan(kTableWise, {1}),
        [&](int, const ShardedModel& sharded) {
          sharded.reload(large.weights, plan);
          EXPECT_EQ(sharded.plan().tables[0], plan.tables[0]);
          EXPECT_EQ(TwoTables::look_up(sharded, {90, 80, 70}, 8), (Floats{8, 7, 0, 8}));
        });
}

TEST_P(RawIds, TablesThatOutgrowTheirPlanGetANewOne) {
  const TwoTables small(4, {70, 80}, {IdMapKind::kModulo});
  const TwoTables large(20'000, {}, {IdMapKind::kModulo});
  const TwoTables huge(60'000, {}, {IdMapKind::kModulo});
  const auto body = [&](int, const ShardedModel& sharded) {
    sharded.reload(large.weights);
    EXPECT_EQ(TwoTables::look_up(sharded, {-1}, 19'000), (Floats{19'999, 19'000}));
    EXPECT_MENTIONS(outage([&] { sharded.reload(huge.weights); }),
                    "in the memory that is left no plan fits");
    EXPECT_EQ(TwoTables::look_up(sharded, {20'003}), (Floats{3, 0}));
  };
  serve(small.model, small.weights, TwoTables::plan(kTableWise, {1}), body,
        [](ShardOptions& options) { options.topology.memory_bytes = {400'000}; });
}

TEST(IdMap, TakesAtMost22BytesARow) {
  for (const IdMapKind kind : {IdMapKind::kSorted, IdMapKind::kHashed, IdMapKind::kKeys}) {
    EXPECT_LE(id_index_bytes({.num_embeddings = 100'000, .id_map = IdMapConfig{kind}}), 2'200'000);
  }
}

TEST(IdMap, HashesAsFbgemmDoes) {
  EXPECT_EQ(zch_hash(0), 0xffd8b21eb0d00460);
  EXPECT_EQ(zch_hash(42), 0x4b5c06ecca824928);
  EXPECT_EQ(zch_hash(-1), 0x7e93cb39c93543a9);
}

TEST(IdMap, IsRefusedIfItsSettingsOrTensorsAreWrong) {
  const auto refusal_of = [](const Ids& keys, const IdMapConfig& map) {
    const TwoTables two(6, keys, map);
    return refusal([&] { shard_quant_model(two.model, two.weights); });
  };
  using enum IdMapKind;
  EXPECT_MENTIONS(refusal_of({7, 8, 7}, {kKeys}), "lists id 7 twice, for rows 0 and 2");
  EXPECT_MENTIONS(refusal_of({1, 2, 3}, {.kind = kKeys, .first_row = 4}),
                  "at most 2 int64 entries");
  EXPECT_MENTIONS(refusal_of({}, {.kind = kKeys, .miss_row = 6}), "it names row 6");
  EXPECT_MENTIONS(refusal_of({}, {.kind = kModulo, .max_probe = 3}), "kind modulo does not take");
  EXPECT_MENTIONS(refusal_of({}, {.kind = kHashed, .total_num_buckets = 4}),
                  "output_segments is needed");
  EXPECT_MENTIONS(
      refusal_of({}, {.kind = kHashed, .total_num_buckets = 2, .output_segments = {0, 6, 6}}),
      "rise from 0 to 6");
  EXPECT_MENTIONS(refusal_of({}, {kSorted}), "_managed_collision_modules.ids._mch_sorted_raw_ids");
}

}  // namespace
}  // namespace shardwright
