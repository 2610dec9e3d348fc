#include "shardwright/planner/cache_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "shardwright/core/arithmetic.h"
#include "shardwright/planner/skew.h"

namespace shardwright {
namespace {

double output_bytes_per_batch(const TableConfig& table, int64_t batch_size, ScalarType type) {
  double rows = 0;
  for (size_t f = 0; f < table.feature_names.size(); ++f) {
    rows += static_cast<double>(std::max(table.bags_per_batch(f, batch_size), batch_size)) *
            (table.pooling == Pooling::kNone ? table.pooling_factors[f] : 1);
  }
  return rows * static_cast<double>(table.embedding_dim * element_bytes(type));
}

}  // namespace

double cache_lines_per_row(DataType type, int64_t columns, int64_t row_alignment) {
  const int64_t used_bytes = row_bytes(type, columns);
  const int64_t grain = std::gcd(round_up(used_bytes, row_alignment), kCacheLineBytes);
  return static_cast<double>(round_up(used_bytes, grain) + kCacheLineBytes - grain) /
         kCacheLineBytes;
}

CacheModel::CacheModel(const Model& model, const Topology& topology, const CostConstants& costs)
    : batch_size_(model.batch_size),
      row_alignment_(topology.resident_row_alignment()),
      exponent_(*costs.zipf_exponent),
      misses_are_free_(*costs.miss_ns == 0 && *costs.miss_line_ns == 0) {
  if (misses_are_free_) return;
  std::vector<Reads> tables;
  double output_bytes = 0;
  for (const TableRef table : list_tables(model)) {
    tables.push_back(reads_of(*table.config));
    output_bytes += output_bytes_per_batch(*table.config, batch_size_, topology.output_dtype);
  }
  const double batches = topology.serving == Serving::kPerRank ? topology.world_size : 1;
  const auto touched_bytes = [&](double calls) {
    double bytes = std::min(calls, 1.0) * batches * output_bytes;
    for (const Reads& table : tables) {
      bytes += table.row_bytes *
               distinct_rows(calls * batches * table.rows_per_batch, table.rows, table.exponent);
    }
    return bytes;
  };
  const auto hosts = static_cast<double>(topology.host_count());
  const double cache_bytes = *costs.cache_mb * 1e6 * hosts;
  // Finds log2(T), between -32 and 32, to within 0.001.
  double log_calls = 0;
  for (int halvings = 0; halvings < 15; ++halvings) {
    const double step = std::ldexp(16, -halvings);
    log_calls += touched_bytes(std::exp2(log_calls)) < cache_bytes ? step : -step;
  }
  window_calls_ = std::exp2(log_calls);
}

// The rows that one more call adds to those of the window.
double CacheModel::read_miss_share(const TableConfig& table, double batches) const {
  if (misses_are_free_) return 0;
  const Reads reads = reads_of(table);
  const double draws = batches * reads.rows_per_batch;
  if (draws == 0) return 0;
  const double added = distinct_rows((window_calls_ + 1) * draws, reads.rows, reads.exponent) -
                       distinct_rows(window_calls_ * draws, reads.rows, reads.exponent);
  return std::clamp(added / draws, 0.0, 1.0);
}

double CacheModel::write_miss_share() const {
  return misses_are_free_ ? 0 : std::max(1 - window_calls_, 0.0);
}

CacheModel::Reads CacheModel::reads_of(const TableConfig& table) const {
  const double ids = table.ids_per_batch(batch_size_);
  const auto stride_bytes =
      static_cast<double>(round_up(row_bytes(table.type(), table.embedding_dim), row_alignment_));
  const double lines = cache_lines_per_row(table.type(), table.embedding_dim, row_alignment_);
  const double fetched_bytes = lines * kCacheLineBytes;
  return {static_cast<double>(table.rows()), std::min(stride_bytes, fetched_bytes),
          ids * std::max(fetched_bytes / stride_bytes, 1.0),
          table.zipf_exponent.value_or(exponent_)};
}

}  // namespace shardwright
