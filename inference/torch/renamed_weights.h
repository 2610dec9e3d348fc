#pragma once

#include <map>
#include <memory>
#include <string>

#include "shardwright/core/weight_source.h"

namespace shardwright {

// One checkpoint made of tensors of others, under new names. It keeps those alive.
class RenamedWeights final : public WeightSource {
 public:
  // Not to be called while another thread reads.
  void add(const std::string& name, std::shared_ptr<const WeightSource> source,
           std::string source_name);

  std::string origin() const override { return "the module"; }
  std::vector<std::string> names() const override;
  std::optional<TensorInfo> find(const std::string& name) const override;
  void read_rows(const std::string& name, int64_t begin, int64_t count,
                 std::byte* out) const override;
  std::optional<TensorView> view_in_memory(const std::string& name) const override;
  std::optional<TensorInFile> find_in_file(const std::string& name) const override;

 private:
  struct Entry {
    std::shared_ptr<const WeightSource> source;
    std::string name;
  };

  std::map<std::string, Entry> entries_;
};

}  // namespace shardwright
