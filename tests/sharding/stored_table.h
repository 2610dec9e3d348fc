// A checkpoint of FP32 tables in which every value of row r is r, plus a base.

#pragma once

#include <numeric>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "shardwright/core/batch_ops.h"
#include "shardwright/inference/memory_weights.h"
#include "shardwright/inference/quantize.h"
#include "shardwright/inference/shard.h"
#include "shardwright/tests/support/scratch_folder.h"

namespace shardwright {

using Ids = std::vector<int64_t>;

inline Ids ids_from(int64_t first, int64_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

class StoredTable : public testing::Test {
 protected:
  static constexpr int64_t kDim = 32;
  static constexpr int64_t kRowBytes = kDim * sizeof(float);

  static Tensor rows_of(const Ids& ids, float base) {
    Tensor rows = Tensor::matrix(ScalarType::kFloat32, std::ssize(ids), kDim);
    for (int64_t i = 0; i < std::ssize(ids); ++i)
      std::fill_n(rows.view.as<float>() + i * kDim, kDim, base + static_cast<float>(ids[i]));
    return rows;
  }

  // The table "t", and "small" beside it if that has rows. The file is renamed into place.
  void write(int64_t rows, float base = 0, int64_t small_rows = 0) const {
    Model model{{{.tables = {{.name = "t",
                              .num_embeddings = rows,
                              .embedding_dim = kDim,
                              .data_type = DataType::kFp32}}}}};
    MemoryWeights weights;
    weights.add("ebc.embedding_bags.t.weight", rows_of(ids_from(0, rows), base));
    if (small_rows > 0) {
      model.modules[0].tables.push_back({.name = "small",
                                         .num_embeddings = small_rows,
                                         .embedding_dim = kDim,
                                         .feature_names = {"t"},
                                         .data_type = DataType::kFp32,
                                         .pooling_factors = {1000},
                                         .zipf_exponent = 0});
      weights.add("ebc.embedding_bags.small.weight", rows_of(ids_from(0, small_rows), base));
    }
    quantize_checkpoint(model, weights, path);
  }

  ShardedModel spilled(int64_t memory_bytes, const FileOptions& files = {}, int threads = 1) const {
    return shard_quant_model(path,
                             {.topology = {.memory_bytes = {memory_bytes}, .spill = Spill::kDisk},
                              .runtime = {.threads = threads, .files = files}})
        .model;
  }
  ShardedModel mapped() const {
    return shard_quant_model(path, {.runtime = {.threads = 1, .files = {.mmap = true}}}).model;
  }

  // Looks each id up as a bag of its own. Returns what its row has beyond the id, or -1 if the
  // rows do not all agree on that.
  static float base_of(const ShardedModel& model, const Ids& ids) {
    Batch batch{{"t"}};
    batch.values = view_of(ids);
    batch.lengths = batch.own(Ids(ids.size(), 1));
    const Outputs outputs = model.forward(batch);
    const TensorView values = outputs.matrices[0].values.view;
    const float base = float_at(values, 0, 0) - static_cast<float>(ids[0]);
    for (int64_t i = 0; i < values.rows(); ++i) {
      for (int64_t c = 0; c < values.columns(); ++c) {
        if (float_at(values, i, c) != base + static_cast<float>(ids[i])) return -1;
      }
    }
    return base;
  }

  static void update(const ShardedModel& model, const Ids& ids, float base) {
    model.update_rows("t", view_of(ids), rows_of(ids, base).view);
  }

  const ScratchFolder folder;
  const std::filesystem::path path = folder / "model.safetensors";
};

}  // namespace shardwright
