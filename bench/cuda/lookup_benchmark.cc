#include "shardwright/bench/cuda/lookup_benchmark.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "shardwright/core/error.h"
#include "shardwright/core/random.h"
#include "shardwright/quant/cuda/lookups.h"
#include "shardwright/quant/row_codec.h"

namespace shardwright::cuda {
namespace {

constexpr int64_t kDistinctRows = 4093;  // A table repeats these. Only addresses matter to speed.
// Batches take turns. Between two turns of one, the others read this much, several times the cache.
constexpr int64_t kBytesOfAllBatches = int64_t{400} << 20;
constexpr int64_t kFewestBatches = 4;
constexpr int kRuns = 7;

class Bench {
 public:
  Bench(const BenchWorkload& workload, Gpu& gpu)
      : workload_(workload), stream_(gpu.new_stream()), memory_(*stream_) {
    int64_t columns = 0;
    for (const BenchTable& table : workload.tables) {
      add_table(table);
      columns += table.dim;
    }
    out_ = memory_.matrix(ScalarType::kFloat32, workload.batch_size, columns);
    lengths_ = upload(std::vector(bags(), static_cast<int32_t>(workload.bag_length)));
    last_ids_.resize(workload.ids());
    const int64_t table_bytes =
        workload.rows * std::ssize(workload.tables) * shards_[0].stride_bytes;
    ids_.resize(std::max(kFewestBatches,
                         std::min(kBytesOfAllBatches, table_bytes) / workload.useful_bytes()));
    for (Indices& ids : ids_) {
      for (int32_t& id : last_ids_)
        id = static_cast<int32_t>(random_.between(0, workload.rows - 1));
      ids = upload(last_ids_);
    }
    faults_ = memory_.upload(std::vector<Faults>(1));
  }

  double time_calls(int calls) {
    stream_->synchronize();
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) look_up(ids_[next_batch_++ % ids_.size()]);
    stream_->synchronize();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
  }

  // Of the last sample of the last batch.
  void check_result() {
    look_up(ids_.back());
    std::vector<float> sample(out_.columns());
    stream_->download(reinterpret_cast<std::byte*>(sample.data()), out_.at(out_.rows() - 1),
                      out_.row(0).size_bytes());
    const float* value = sample.data();
    for (size_t t = 0; t < shards_.size(); ++t) {
      for (int64_t column = 0; column < shards_[t].columns; ++column) {
        if (*value++ == expected(t, column)) continue;
        fail(ErrorKind::kInternal, "{}: column {} of table {} is wrong", workload_.name, column, t);
      }
    }
  }

 private:
  int64_t bags() const { return std::ssize(workload_.tables) * workload_.batch_size; }

  Indices upload(const std::vector<int32_t>& values) {
    return {reinterpret_cast<const std::byte*>(memory_.upload(values)), sizeof(int32_t), false};
  }

  void add_table(const BenchTable& table) {
    const int64_t stride = round_up(row_bytes(table.type, table.dim), 16);
    const int64_t distinct = std::min(kDistinctRows, workload_.rows);
    std::vector<std::byte>& rows = distinct_rows_.emplace_back(distinct * stride);
    std::vector<float> values(table.dim);
    for (int64_t row = 0; row < distinct; ++row) {
      for (float& value : values) value = static_cast<float>(random_.unit() - 0.5);
      quantize_row(table.type, values, &rows[row * stride]);
    }
    std::byte* data = tables_.emplace_back(stream_->gpu().allocate(workload_.rows * stride)).get();
    for (int64_t row = 0; row < workload_.rows; row += distinct) {
      stream_->upload(data + row * stride, rows.data(),
                      std::min(distinct, workload_.rows - row) * stride);
    }
    shards_.push_back({.data = data,
                       .rows = workload_.rows,
                       .id_count = workload_.rows,
                       .stride_bytes = static_cast<uint32_t>(stride),
                       .columns = static_cast<int32_t>(table.dim),
                       .type = table.type});
  }

  void look_up(const Indices& ids) {
    Scratch scratch(*stream_);
    const int64_t* offsets = scan({.sizes = {.lengths = lengths_,
                                             .has_lengths = true,
                                             .bags = bags(),
                                             .ids = workload_.ids()},
                                   .faults = faults_},
                                  scratch);
    Lookups lookups;
    int64_t column = 0;
    for (const ShardRows& shard : shards_) {
      lookups.add({.shard = shard,
                   .ids = ids,
                   .offsets = offsets,
                   .bags = workload_.batch_size,
                   .out = Matrix::of(out_.slice_columns(column, shard.columns)),
                   .rows = workload_.batch_size,
                   .output = 0},
                  static_cast<double>(workload_.bag_length));
      offsets += workload_.batch_size;
      column += shard.columns;
    }
    lookups.launch(scratch, faults_);
  }

  float expected(size_t table, int64_t column) const {
    const ShardRows& shard = shards_[table];
    const int64_t end =
        static_cast<int64_t>(table + 1) * workload_.batch_size * workload_.bag_length;
    float sum = 0;
    float biases = 0;
    for (int64_t i = end - workload_.bag_length; i < end; ++i) {
      const std::byte* row =
          &distinct_rows_[table][last_ids_[i] % kDistinctRows * shard.stride_bytes];
      sum = std::fma(read_code(shard.type, row, column), read_scale(shard.type, row).scale, sum);
      biases += read_scale(shard.type, row).bias;
    }
    return sum + biases;
  }

  const BenchWorkload& workload_;
  const std::shared_ptr<Stream> stream_;
  Scratch memory_;
  Random random_{1};
  std::vector<Memory> tables_;
  std::vector<ShardRows> shards_;
  std::vector<std::vector<std::byte>> distinct_rows_;
  std::vector<int32_t> last_ids_;
  std::vector<Indices> ids_;
  size_t next_batch_ = 0;
  Indices lengths_;
  MutableTensorView out_;
  Faults* faults_ = nullptr;
};

}  // namespace

int64_t BenchWorkload::useful_bytes() const {
  constexpr int64_t kWord = 4;
  int64_t bytes = 0;
  for (const BenchTable& table : tables) {
    bytes += bag_length * (row_bytes(table.type, table.dim) + kWord) + kWord + table.dim * kWord;
  }
  return bytes * batch_size;
}

std::vector<BenchWorkload> bench_workloads() {
  std::vector<BenchTable> mixed;
  for (int copy = 0; copy < 5; ++copy) {
    for (const DataType type : {DataType::kInt8, DataType::kInt4, DataType::kFp16}) {
      for (const int64_t dim : {8, 16, 24, 32}) mixed.push_back({type, dim});
    }
  }
  return {{"int8_dim128", std::vector<BenchTable>(16, {DataType::kInt8, 128}), 2'000'000, 8192, 20},
          {"int4_dim128", std::vector<BenchTable>(16, {DataType::kInt4, 128}), 2'000'000, 8192, 20},
          {"fp16_dim128", std::vector<BenchTable>(16, {DataType::kFp16, 128}), 1'000'000, 8192, 20},
          {"one_id_bags", std::vector<BenchTable>(26, {DataType::kInt8, 128}), 1'000'000, 8192, 1},
          {"mixed_narrow", mixed, 2'000'000, 8192, 10},
          {"mixed_narrow_small", mixed, 2'000'000, 256, 10}};
}

double seconds_per_call(const BenchWorkload& workload, int calls, Gpu& gpu) {
  Bench bench(workload, gpu);
  bench.check_result();
  std::array<double, kRuns> seconds = {};
  for (double& run : seconds) run = bench.time_calls(calls);
  std::ranges::sort(seconds);
  return seconds[kRuns / 2];
}

}  // namespace shardwright::cuda
