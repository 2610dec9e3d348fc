#include "shardwright/inference/torch/renamed_weights.h"

#include <utility>

namespace shardwright {

void RenamedWeights::add(const std::string& name, std::shared_ptr<const WeightSource> source,
                         std::string source_name) {
  entries_[name] = {std::move(source), std::move(source_name)};
}

std::vector<std::string> RenamedWeights::names() const {
  std::vector<std::string> result;
  result.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) result.push_back(name);
  return result;
}

std::optional<TensorInfo> RenamedWeights::find(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? std::nullopt : found->second.source->find(found->second.name);
}

void RenamedWeights::read_rows(const std::string& name, int64_t begin, int64_t count,
                               std::byte* out) const {
  const Entry& entry = entries_.at(name);
  entry.source->read_rows(entry.name, begin, count, out);
}

std::optional<TensorView> RenamedWeights::view_in_memory(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  return entry.source->view_in_memory(entry.name);
}

std::optional<TensorInFile> RenamedWeights::find_in_file(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  return entry.source->find_in_file(entry.name);
}

}  // namespace shardwright
