#pragma once

#include <map>
#include <memory>
#include <string>

#include "shardwright/core/weight_source.h"

namespace shardwright {

// A checkpoint made of tensors that are already in memory, the host's or a GPU's, with any strides.
// Nothing is copied until it is read.
class MemoryWeights final : public WeightSource {
 public:
  // Replaces any tensor of that name. `owner` keeps the memory alive; without one, the caller does.
  // Not to be called while another thread reads.
  void add(const std::string& name, const TensorView& view, std::shared_ptr<const void> owner = {});
  void add(const std::string& name, const Tensor& tensor) { add(name, tensor.view, tensor.memory); }

  std::string origin() const override { return "the state_dict"; }
  std::vector<std::string> names() const override;
  std::optional<TensorInfo> find(const std::string& name) const override;
  void read_rows(const std::string& name, int64_t begin, int64_t count,
                 std::byte* out) const override;
  std::optional<TensorView> view_in_memory(const std::string& name) const override;

 private:
  struct Entry {
    TensorView view;
    std::shared_ptr<const void> owner;
  };

  std::map<std::string, Entry> tensors_;
};

}  // namespace shardwright
