#include "shardwright/inference/memory_weights.h"

#include "shardwright/core/error.h"

namespace shardwright {

void MemoryWeights::add(const std::string& name, const TensorView& view,
                        std::shared_ptr<const void> owner) {
  if (view.device.type != DeviceType::kCpu) {
    refuse("tensor {} is on {}, but weights are read from the cpu", in_quotes(name),
           view.device.type);
  }
  tensors_[name] = {view, std::move(owner)};
}

std::vector<std::string> MemoryWeights::names() const {
  std::vector<std::string> result;
  result.reserve(tensors_.size());
  for (const auto& [name, entry] : tensors_) result.push_back(name);
  return result;
}

std::optional<TensorInfo> MemoryWeights::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return std::nullopt;
  const TensorView& view = found->second.view;
  return TensorInfo{view.type, {view.shape().begin(), view.shape().end()}};
}

void MemoryWeights::read_rows(const std::string& name, int64_t begin, int64_t count,
                              std::byte* out) const {
  const TensorView& view = tensors_.at(name).view;
  copy_elements(view.slice_rows(begin, count),
                MutableTensorView::matrix(out, view.type, count, view.columns()));
}

}  // namespace shardwright
