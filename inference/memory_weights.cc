#include "shardwright/inference/memory_weights.h"

#include "shardwright/quant/cuda/transfer.h"

namespace shardwright {

void MemoryWeights::add(const std::string& name, const TensorView& view,
                        std::shared_ptr<const void> owner) {
  // Whichever stream wrote it, it is read on others.
  if (view.device.type != DeviceType::kCpu) cuda::open_gpu(view.device.index).synchronize();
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
  cuda::copy_anywhere(view.slice_rows(begin, count),
                      MutableTensorView::matrix(out, view.type, count, view.columns()));
}

std::optional<TensorView> MemoryWeights::view_in_memory(const std::string& name) const {
  return tensors_.at(name).view;
}

}  // namespace shardwright
