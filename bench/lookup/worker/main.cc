// One contender of the lookup benchmark: Shardwright, FBGEMM's bare kernel, or the floor. It loads
// its tables once, and then answers each line of standard input with a line:
//
//   batches N FOLDER   reads FOLDER/0.safetensors and the N - 1 after it
//   turn               looks each batch up once, and prints the nanoseconds of every call
//   save FILE          writes the first batch's output matrix to FILE, as raw fp32

#include <chrono>
#include <fstream>
#include <iostream>

#include <CLI/CLI.hpp>
#include <fmt/ranges.h>

#include "bench/lookup/worker/bare_kernel.h"
#include "shardwright/core/batch_shape.h"
#include "shardwright/core/error.h"
#include "shardwright/formats/batch_file.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/inference/random_weights.h"
#include "shardwright/inference/shard.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/quant/table_chunks.h"

namespace shardwright::bench {
namespace {

struct Options {
  std::string config;
  std::string weights;
  std::string plan;
  int threads = 1;
  std::vector<std::string> fbgemm;
  int floor = -1;
};

class Contender {
 public:
  virtual ~Contender() = default;
  virtual void prepare(const std::vector<Batch>& /*batches*/) {}
  // The whole output of batch `index`.
  virtual Tensor look_up(const std::vector<Batch>& batches, size_t index) = 0;
};

class Ours final : public Contender {
 public:
  explicit Ours(ShardedModel model) : model_(std::move(model)) {}

  Tensor look_up(const std::vector<Batch>& batches, size_t index) override {
    return model_.forward(batches[index]).matrices.front().values;
  }

 private:
  ShardedModel model_;
};

// Offsets and the output are made before any call is timed.
class Bare final : public Contender {
 public:
  Bare(const ShardedModel& model, const Options& options)
      : arena_(host_device().allocate(model.rank_bytes()[0] + model.rank_bytes()[1] + 64)) {
    const std::shared_ptr<const WeightSource> weights = model.weights();
    const std::vector<TableReader> readers = open_tables(model.model(), *weights);
    std::vector<BareTable> tables;
    std::vector<MutableTensorView> rows;
    std::byte* next = arena_.get();
    for (const TableReader& reader : readers) {
      const TableConfig& table = *reader.table().config;
      const int64_t stride = round_up(row_bytes(table.type(), table.embedding_dim), 4);
      tables.push_back({next, table.type(), table.rows(), table.embedding_dim, stride, columns_});
      rows.push_back(MutableTensorView::matrix(next, ScalarType::kUInt8, table.rows(), stride));
      next += round_up(table.rows() * stride, 64);
      columns_ += table.embedding_dim;
    }
    TableChunks(readers).for_each(*make_thread_pool(1), {}, [&](const TableChunk& chunk) {
      copy_columns({tables[chunk.table].type, 0, 0, tables[chunk.table].dim},
                   readers[chunk.table].read_rows(chunk.first_row, chunk.rows).view,
                   rows[chunk.table].slice_rows(chunk.first_row, chunk.rows));
    });
    kernel_ = options.floor >= 0 ? make_floor(tables, options.floor)
                                 : make_fbgemm(tables, options.fbgemm);
  }

  void prepare(const std::vector<Batch>& batches) override {
    batches_.clear();
    for (const Batch& batch : batches) {
      if (batch.values.type != ScalarType::kInt32) refuse("a bare kernel needs int32 ids");
      const BatchShape shape = measure_batch(batch);
      std::vector<int32_t> offsets = {0};
      const BagLengths lengths(batch);
      for (int64_t bag = 0; bag < shape.samples * std::ssize(shape.keys); ++bag) {
        offsets.push_back(offsets.back() + static_cast<int32_t>(lengths[bag]));
      }
      batches_.push_back({shape.samples, batch.values.as<int32_t>(), std::move(offsets)});
    }
    out_ = Tensor::matrix(ScalarType::kFloat32, batches_.front().samples, columns_);
  }

  Tensor look_up(const std::vector<Batch>& /*batches*/, size_t index) override {
    kernel_(batches_[index], out_.view.as<float>());
    return out_;
  }

 private:
  Memory arena_;
  int64_t columns_ = 0;
  BareKernel kernel_;
  std::vector<BareBatch> batches_;
  Tensor out_;
};

std::unique_ptr<Contender> make_contender(const Options& options) {
  const Model model = read_config(options.config).model;
  ShardOptions sharding{.topology = {.world_size = 2}, .runtime = {.threads = options.threads}};
  if (!options.plan.empty()) sharding.sharding_plan = read_plan(options.plan);
  ShardResult sharded =
      options.weights.empty()
          ? shard_quant_model(model, RandomWeights(model, 0), sharding)
          : shard_quant_model(model, std::filesystem::path(options.weights), sharding);
  if (options.fbgemm.empty() && options.floor < 0) {
    return std::make_unique<Ours>(std::move(sharded.model));
  }
  return std::make_unique<Bare>(sharded.model, options);
}

std::vector<int64_t> take_turn(Contender& contender, const std::vector<Batch>& batches) {
  std::vector<int64_t> times_ns(batches.size());
  for (size_t b = 0; b < batches.size(); ++b) {
    const auto start = std::chrono::steady_clock::now();
    contender.look_up(batches, b);
    times_ns[b] = std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  }
  return times_ns;
}

void serve(Contender& contender) {
  const auto rest_of_line = [] {
    std::string text;
    std::getline(std::cin >> std::ws, text);
    return text;
  };
  std::vector<Batch> batches;
  for (std::string command; std::cin >> command; std::cout << '\n' << std::flush) {
    if (size_t count = 0; command == "batches" && std::cin >> count && count > 0) {
      const std::string folder = rest_of_line();
      batches.clear();
      for (size_t b = 0; b < count; ++b) {
        batches.push_back(read_batch(fmt::format("{}/{}.safetensors", folder, b)));
      }
      contender.prepare(batches);
    } else if (command == "turn") {
      std::cout << fmt::format("{}", fmt::join(take_turn(contender, batches), " "));
    } else if (command == "save" && !batches.empty()) {
      const Tensor output = contender.look_up(batches, 0);
      std::ofstream(rest_of_line(), std::ios::binary)
          .write(output.view.as<char>(), output.view.size_bytes());
    } else {
      refuse("cannot do {}", in_quotes(command));
    }
  }
}

}  // namespace
}  // namespace shardwright::bench

int main(int argc, char** argv) try {
  shardwright::bench::Options options;
  CLI::App app("One contender of the lookup benchmark");
  app.add_option("config", options.config)->required();
  app.add_option("--weights", options.weights, "Default: random ones");
  app.add_option("--plan", options.plan, "For 2 ranks. Default: the planner's");
  app.add_option("--threads", options.threads);
  app.add_option("--fbgemm", options.fbgemm, "Be the kernel of the last of these shared libraries");
  app.add_option("--floor", options.floor, "Be the floor, prefetching this many ids ahead");
  CLI11_PARSE(app, argc, argv);
  shardwright::bench::serve(*shardwright::bench::make_contender(options));
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
