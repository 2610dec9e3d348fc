// A whole model, as shardwright.package wrote it: raw ids and dense inputs in, scores out. It needs
// LibTorch at run time, and no Python.
//
//   const Package ranker = load_package("ranker/1", {.topology = {.world_size = 4}});
//   const std::vector<DenseTensor> scores = ranker.forward({batch, {DenseTensor::of("dense",
//   values, {2, 13})}});
//
// A package holds machine code, so trust one as you would a program.

#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "shardwright/formats/dense_tensor.h"
#include "shardwright/formats/package_json.h"
#include "shardwright/inference/shard.h"

namespace shardwright {

// All of a package but its tables. A handle, which any thread may call.
class DenseModel {
 public:
  // Checks every file, and that this host can run the code. It reads no table.
  explicit DenseModel(const std::filesystem::path& folder);

  // Its inputs and outputs, with their types and shapes.
  const PackageManifest& manifest() const;

  // A batch file, with each dense input as a tensor of its name.
  ModelInputs read_inputs(const std::filesystem::path& path) const;

  // What the package was made with, and the outputs that PyTorch gave for that.
  const ModelInputs& example_inputs() const;
  const std::vector<DenseTensor>& example_outputs() const;

  // Looks a batch up for one of the manifest's lookups, with the outputs that outputs_of() gives
  // it.
  using LookUp = std::function<Outputs(size_t lookup, const Batch& batch)>;
  std::vector<OutputSpec> outputs_of(const Model& tables) const;

  // Package::forward(), for tables that lie anywhere.
  std::vector<DenseTensor> forward(const ModelInputs& inputs, const Model& tables,
                                   const LookUp& look_up) const;

  // Throws unless `outputs` are those `wanted`, to within rounding. Returns the largest difference.
  double compare(std::span<const DenseTensor> outputs, std::span<const DenseTensor> wanted) const;

 private:
  struct State;

  std::shared_ptr<const State> state_;
};

// A handle, which any thread may call. A call sees one version of all the tables.
class Package {
 public:
  // `tables` were loaded from the model.safetensors beside `dense`.
  Package(DenseModel dense, ShardedModel tables);

  // The outputs, in the model's order. In a group, each lookup that the model makes is one turn.
  std::vector<DenseTensor> forward(const ModelInputs& inputs) const;

  // Runs the example, and throws unless the outputs are PyTorch's to within rounding. Returns the
  // largest difference.
  double verify() const;

  const DenseModel& dense() const { return dense_; }
  // For updates and stats. For other dense layers, or new rows of a table in the manifest's
  // fixed_ties, load another package.
  const ShardedModel& tables() const { return tables_; }

 private:
  DenseModel dense_;
  ShardedModel tables_;
  std::vector<ShardedModel> selections_;  // One for each lookup.
};

Package load_package(const std::filesystem::path& folder, const ShardOptions& options = {});

}  // namespace shardwright
