// The oracle for update_rows(): the float checkpoint that would have to be loaded afresh.

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "shardwright/core/random.h"
#include "shardwright/inference/random_weights.h"

namespace shardwright {

struct FloatRows {
  TableRef table;
  std::vector<int64_t> ids;
  std::vector<float> values;

  std::string name() const { return table.module->path + "/" + table.config->name; }
  TensorView rows() const;
};

// Up to `most_ids` of any table's, which may repeat.
FloatRows draw_rows(const Model& model, int64_t most_ids, Random& random);

// Random weights with some rows replaced.
class EditedWeights final : public WeightSource {
 public:
  EditedWeights(const Model& model, uint64_t seed);

  // Returns how many of the ids have no row.
  int64_t edit(const FloatRows& update);

  std::string origin() const override { return "the edited weights"; }
  std::vector<std::string> names() const override { return base_.names(); }
  std::optional<TensorInfo> find(const std::string& name) const override {
    return base_.find(name);
  }
  void read_rows(const std::string& name, int64_t begin, int64_t count,
                 std::byte* out) const override;

 private:
  RandomWeights base_;
  std::map<std::string, std::string> owners_;  // Of each table's weight. Edits are kept there.
  std::map<std::string, std::map<int64_t, std::vector<float>>> edits_;  // By tensor and row.
};

// Every byte of every tensor.
std::map<std::string, std::string> contents_of(const WeightSource& source);

}  // namespace shardwright
