#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "shardwright/core/model.h"
#include "shardwright/core/random.h"
#include "shardwright/core/weight_source.h"

namespace shardwright {

// A float checkpoint for a completed model, made up as it is read, so it takes no memory. A value
// depends on the seed, the table's index and its own position alone. Rows differ in range and
// centre. A pruned table gets a remapping, and features their position weights. Tied tables are
// equal.
class RandomWeights final : public WeightSource {
 public:
  RandomWeights(const Model& model, uint64_t seed);

  std::string origin() const override { return "the random weights"; }
  std::vector<std::string> names() const override;
  std::optional<TensorInfo> find(const std::string& name) const override;
  void read_rows(const std::string& name, int64_t begin, int64_t count,
                 std::byte* out) const override;

 private:
  struct Entry {
    TensorInfo info;
    Random random;
    int64_t remapped_rows = 0;
  };

  std::map<std::string, Entry> tensors_;
};

}  // namespace shardwright
