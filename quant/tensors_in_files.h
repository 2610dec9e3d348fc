// Some matrices of a source, read from their files, so that the source itself can go.

#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "shardwright/core/weight_source.h"

namespace shardwright {

class TensorsInFiles final : public WeightSource {
 public:
  // `source` has each of the matrices in a file.
  TensorsInFiles(const WeightSource& source, const std::vector<std::string>& names)
      : origin_(source.origin()), names_(names) {
    for (const std::string& name : names) {
      tensors_[name] = {source.find(name).value(), source.find_in_file(name).value()};
    }
  }

  std::string origin() const override { return origin_; }
  std::vector<std::string> names() const override { return names_; }
  std::optional<TensorInfo> find(const std::string& name) const override {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? std::nullopt : std::optional(found->second.first);
  }
  void read_rows(const std::string& name, int64_t begin, int64_t count,
                 std::byte* out) const override {
    const auto& [info, in_file] = tensors_.at(name);
    const int64_t row_bytes = info.shape[1] * element_bytes(info.type);
    in_file.read(begin * row_bytes, std::span(out, count * row_bytes));
  }

 private:
  std::string origin_;
  std::vector<std::string> names_;
  std::map<std::string, std::pair<TensorInfo, TensorInFile>> tensors_;
};

}  // namespace shardwright
