#include "shardwright/planner/cache_model.h"

#include <algorithm>
#include <cmath>
#include <list>
#include <numeric>
#include <unordered_map>

#include <gtest/gtest.h>

#include "shardwright/core/random.h"
#include "shardwright/planner/cost_model.h"
#include "shardwright/tests/planner/problems.h"

namespace shardwright {
namespace {

// Rows of 64 bytes, so a row is a line.
TableConfig table_of(std::string name, int64_t rows, double pooling_factor) {
  return {.name = std::move(name),
          .num_embeddings = rows,
          .embedding_dim = 60,
          .pooling_factors = {pooling_factor}};
}

CostConstants cache_of(double megabytes, double exponent) {
  return {.miss_ns = 1, .miss_line_ns = 1, .cache_mb = megabytes, .zipf_exponent = exponent};
}

// Each table's share of misses in a real least-recently-used cache, once it is warm.
std::vector<double> simulate(const Model& model, size_t cache_lines, double exponent) {
  constexpr int kWarmCalls = 100;
  constexpr int kCountedCalls = 100;
  const std::vector<TableConfig>& tables = model.modules[0].tables;
  std::vector<std::vector<double>> cumulative;
  for (const TableConfig& table : tables) {
    std::vector<double>& sums = cumulative.emplace_back(table.rows());
    for (size_t k = 0; k < sums.size(); ++k) {
      sums[k] = std::pow(static_cast<double>(k) + 1.5, -exponent);
    }
    std::partial_sum(sums.begin(), sums.end(), sums.begin());
  }
  std::list<int64_t> by_age;
  std::unordered_map<int64_t, std::list<int64_t>::iterator> cached;
  const auto misses = [&](int64_t line) {
    const auto [entry, is_new] = cached.try_emplace(line);
    if (!is_new) by_age.erase(entry->second);
    entry->second = by_age.insert(by_age.end(), line);
    if (by_age.size() > cache_lines) {
      cached.erase(by_age.front());
      by_age.pop_front();
    }
    return is_new;
  };
  Random random(1);
  std::vector<double> shares(tables.size());
  for (int call = 0; call < kWarmCalls + kCountedCalls; ++call) {
    for (size_t t = 0; t < tables.size(); ++t) {
      const double ids = tables[t].pooling_factors[0] * static_cast<double>(model.batch_size);
      for (int i = 0; i < ids; ++i) {
        const auto row =
            std::ranges::lower_bound(cumulative[t], random.unit() * cumulative[t].back());
        const bool missed = misses((row - cumulative[t].begin()) * 8 + static_cast<int64_t>(t));
        if (missed && call >= kWarmCalls) shares[t] += 1 / (ids * kCountedCalls);
      }
    }
  }
  return shares;
}

TEST(CacheModel, AgreesWithASimulatedCache) {
  const Model model = model_of(
      {table_of("tiny", 20, 100), table_of("busy", 100'000, 300), table_of("rare", 30'000, 30)}, 1);
  for (const double exponent : {0.0, 0.7, 1.0, 1.05, 1.3}) {
    for (const int lines : {1000, 4000}) {
      const CacheModel cache(model, cpu_ranks(1), cache_of(64e-6 * lines, exponent));
      const std::vector<double> simulated = simulate(model, lines, exponent);
      for (size_t t = 0; t < simulated.size(); ++t) {
        EXPECT_NEAR(cache.read_miss_share(model.modules[0].tables[t], 1), simulated[t], 0.05)
            << "table " << t << ", exponent " << exponent << ", " << lines << " lines";
      }
    }
  }
}

TEST(CacheModel, ATableMissesOnlyWhenOthersCrowdItOut) {
  const auto misses_beside = [](int64_t other_rows) {
    const Model model = model_of({table_of("t", 10'000, 1), table_of("other", other_rows, 1000)});
    const CacheModel cache(model, cpu_ranks(1), cache_of(1, 0));
    return std::pair(cache.read_miss_share(model.modules[0].tables[0], 1),
                     cache.write_miss_share());
  };
  EXPECT_EQ(misses_beside(10), std::pair(0.0, 0.0));
  EXPECT_NEAR(misses_beside(1'000'000).first, 1, 1e-9);
  // A call touches 512 × 1001 lines and two outputs, of which 1 MB stays.
  EXPECT_NEAR(misses_beside(1'000'000).second, 1 - 1e6 / (512 * (1001 * 64 + 2 * 240)), 1e-4);
}

TEST(CacheModel, EveryShareIsAShareAtTheExtremes) {
  for (const double exponent : {0.0, 1e-9, 1.0, 50.0, 1e9}) {
    for (const double megabytes : {0.0, 1.0, 1e9}) {
      const Model model = model_of({table_of("one", 1, 1), table_of("idle", 100, 0),
                                    table_of("vast", int64_t{1} << 50, 1e4)});
      const CacheModel cache(model, cpu_ranks(1), cache_of(megabytes, exponent));
      for (const TableConfig& table : model.modules[0].tables) {
        const double share = cache.read_miss_share(table, 1);
        EXPECT_TRUE(share >= 0 && share <= 1) << table.name << ": " << share;
      }
    }
  }
}

// The lower bound relies on it.
TEST(CacheModel, TimeStaysAffineInTheRowsOfAShard) {
  const Model model = model_of({table_of("t", 1'000'000, 20)});
  const auto costs = make_cost_model(
      CostModelKind::kInference,
      complete_topology({.world_size = 2, .serving = Serving::kPerRank, .costs = cache_of(4, 1)}),
      model);
  const auto ms = [&](int64_t rows) {
    const Block block{.rows = rows, .columns = 60};
    return costs->shard_cost(model.modules[0].tables[0], ShardingType::kRowWise, block).compute_ms;
  };
  EXPECT_NEAR(ms(1) + ms(999'999), 2 * ms(500'000), 1e-12);
}

}  // namespace
}  // namespace shardwright
