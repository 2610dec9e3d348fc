// Finds a table's tensors under other names than the model's own.

#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/core/weight_source.h"

namespace shardwright {

// Has all of a source's tensors, and also shows some under the names that the model's tables lack:
// those that differ only in wrappers (core/wrapped_names.h), and those of a table that is tied. The
// source must outlive it.
class AliasedWeights final : public WeightSource {
 public:
  AliasedWeights(const WeightSource& source, const Model& model);

  // The source's own name for a tensor.
  const std::string& stored_name(const std::string& name) const;

  std::string origin() const override { return source_.origin(); }
  std::vector<std::string> names() const override { return source_.names(); }
  std::optional<TensorInfo> find(const std::string& name) const override {
    return source_.find(stored_name(name));
  }
  void read_rows(const std::string& name, int64_t begin, int64_t count,
                 std::byte* out) const override {
    source_.read_rows(stored_name(name), begin, count, out);
  }
  std::optional<TensorView> view_in_memory(const std::string& name) const override {
    return source_.view_in_memory(stored_name(name));
  }
  std::optional<TensorInFile> find_in_file(const std::string& name) const override {
    return source_.find_in_file(stored_name(name));
  }

 private:
  // Empty if the table has no weight.
  std::string prefix_of(TableRef table) const;
  void add_wrapped_names(const Model& model);
  void add_tied_names(const Model& model);

  const WeightSource& source_;
  std::map<std::string, std::string> stored_names_;
};

}  // namespace shardwright
