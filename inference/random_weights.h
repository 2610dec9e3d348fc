#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "shardwright/core/model.h"
#include "shardwright/core/random.h"
#include "shardwright/core/weight_source.h"

namespace shardwright {

// A float checkpoint for a completed model, made up as it is read, so it takes no memory. A value
// depends on the seed, the table's index and its own position alone. Rows differ in range and
// centre. A pruned table gets a remapping, and features their position weights. Tied tables are
// equal. An id map has some of the ids below twice the table's rows.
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
    std::function<int64_t(int64_t place, Random random)> entry_at;  // For an int64 tensor.
  };

  void add_id_map(TableRef table, uint64_t seed);

  std::map<std::string, Entry> tensors_;
};

}  // namespace shardwright
