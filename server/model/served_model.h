// What a version computes from a request's arguments, wherever its tables lie.

#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "shardwright/inference/package.h"
#include "shardwright/server/model/signature.h"

namespace shardwright::server {

using LookUp = DenseModel::LookUp;

// Any thread may call.
class ServedModel {
 public:
  using Results = std::vector<DenseTensor>;

  // Without dense layers, the outputs are the lookups'.
  ServedModel(Model tables, ScalarType output_type, std::optional<DenseModel> dense);

  const Signature& signature() const { return signature_; }
  bool is_package() const { return dense_.has_value(); }
  // The outputs of each lookup that forward() makes.
  std::vector<OutputSpec> lookups() const;

  Results forward(const ModelInputs& inputs, const LookUp& look_up) const;

  // 0 for inputs that must run alone.
  int64_t count_batched_samples(const ModelInputs& inputs) const;
  // The results of each part, from one run. It may throw where each part alone would not.
  std::vector<Results> forward_batched(std::span<const ModelInputs> parts,
                                       const LookUp& look_up) const;

  // Runs a package's example, or looks id 0 up. If `is_as_packaged`, the example must give the
  // outputs that were stored with it.
  void warm_up(const LookUp& look_up, bool is_as_packaged) const;

  // Turns batching on, or returns why that could change an answer.
  std::optional<std::string> enable_batching(const LookUp& look_up);

 private:
  const Model tables_;
  const std::optional<DenseModel> dense_;
  const Signature signature_;
  std::atomic<bool> is_batched_ = false;
};

}  // namespace shardwright::server
