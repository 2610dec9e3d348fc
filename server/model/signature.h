// A model's inputs and outputs as clients see them, and the way from a request to its arguments.

#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/formats/package_json.h"
#include "shardwright/server/protocol/request.h"

namespace shardwright::server {

class Signature {
 public:
  struct Entry {
    std::string name;
    std::string dtype;
    std::vector<int64_t> shape;  // -1 is any size.
    bool is_optional = false;
  };

  // `package` is null for tables alone, whose outputs are of `output_type`.
  Signature(const Model& tables, ScalarType output_type, const PackageManifest* package);

  const std::vector<Entry>& inputs() const { return inputs_; }
  const std::vector<Entry>& outputs() const { return outputs_; }
  // In the config's order. Empty if the model takes no KeyedJaggedTensor.
  const std::vector<std::string>& keys() const { return keys_; }

  // Checks the names of the inputs and outputs, and leaves the rest to the lookups and the dense
  // layers. The result may view the request.
  ModelInputs bind(const InferRequest& request) const;

  // Those that the request asks for, in its order.
  static std::vector<DenseTensor> select(const InferRequest& request,
                                         std::vector<DenseTensor> outputs);

 private:
  class Tensors;

  std::vector<std::string> keys_of(const InferRequest& request) const;
  Batch bind_flat(Tensors& tensors, std::vector<std::string> keys) const;
  Batch bind_by_feature(Tensors& tensors, std::vector<std::string> keys) const;

  std::vector<Entry> inputs_;
  std::vector<Entry> outputs_;
  std::vector<std::string> dense_inputs_;
  std::vector<std::string> keys_;
  std::unordered_set<std::string> weighted_keys_;
};

}  // namespace shardwright::server
