#include <algorithm>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/error.h"
#include "shardwright/core/interrupt.h"
#include "shardwright/formats/checksum_builder.h"
#include "shardwright/formats/safetensors.h"

namespace shardwright {
namespace {

constexpr int64_t kChunkBytes = int64_t{4} << 20;

}  // namespace

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     std::vector<TensorSpec> tensors, const Metadata& metadata,
                                     Checksums checksums)
    : file_(path), tensors_(std::move(tensors)), metadata_(metadata) {
  std::ranges::stable_sort(tensors_, std::greater(),
                           [](const TensorSpec& tensor) { return dtype_bits(tensor.dtype); });
  if (checksums == Checksums::kStored) checksums_ = std::make_unique<ChecksumBuilder>(tensors_);
  int64_t offset = std::ssize(format_header());
  for (const TensorSpec& tensor : tensors_) {
    const auto [entry, is_new] = slots_.try_emplace(tensor.name);
    if (!is_new) {
      refuse("{} would hold two tensors called {}", in_quotes(path.native()),
             in_quotes(tensor.name));
    }
    entry->second.tensor = slots_.size() - 1;
    entry->second.offset = offset;
    entry->second.size_bytes = tensor.size_bytes;
    offset = saturating_add(offset, tensor.size_bytes);
  }
  file_.reserve(offset);
}

SafetensorsWriter::~SafetensorsWriter() = default;

std::string SafetensorsWriter::format_header() {
  if (checksums_) metadata_[kChecksumsMetadataKey] = checksums_->format(metadata_);
  return format_safetensors_header(tensors_, metadata_);
}

SafetensorsWriter::Slot& SafetensorsWriter::slot_of(const std::string& name) {
  const auto found = slots_.find(name);
  if (found == slots_.end()) {
    fail(ErrorKind::kInternal, "tensor {} was written but not declared", in_quotes(name));
  }
  return found->second;
}

void SafetensorsWriter::write_at(const std::string& name, int64_t offset,
                                 std::span<const std::byte> bytes) {
  check_interrupt();
  Slot& slot = slot_of(name);
  if (offset < 0 || std::ssize(bytes) > slot.size_bytes - offset) {
    fail(ErrorKind::kInternal, "cannot write {} bytes at byte {} of tensor {}, which has {}",
         bytes.size(), offset, in_quotes(name), slot.size_bytes);
  }
  if (checksums_) checksums_->add(slot.tensor, offset, bytes);
  file_.write_at(slot.offset + offset, bytes);
  slot.written_bytes += std::ssize(bytes);
}

void SafetensorsWriter::append(const std::string& name, std::span<const std::byte> bytes) {
  write_at(name, slot_of(name).written_bytes, bytes);
}

void SafetensorsWriter::append(const std::string& name, const TensorView& rows) {
  if (rows.device.type != DeviceType::kCpu) {
    refuse("tensor {} is on a {} device; copy it to the host to save it", in_quotes(name),
           name_of(rows.device.type));
  }
  if (rows.is_contiguous()) return append(name, std::span(rows.data, rows.size_bytes()));
  const int64_t row_bytes = rows.size_bytes() / rows.rows();
  const int64_t step = std::clamp<int64_t>(kChunkBytes / row_bytes, 1, rows.rows());
  const Tensor chunk = Tensor::matrix(rows.type, step, rows.columns());
  for (int64_t begin = 0; begin < rows.rows(); begin += step) {
    const int64_t count = std::min(step, rows.rows() - begin);
    copy_elements(rows.slice_rows(begin, count), chunk.view.slice_rows(0, count));
    append(name, std::span(chunk.view.data, count * row_bytes));
  }
}

void SafetensorsWriter::copy_from(const SafetensorsFile& source, const std::string& name,
                                  const std::optional<std::string>& new_name) {
  const int64_t size_bytes = source.spec(name).size_bytes;
  std::vector<std::byte> chunk;
  for (int64_t offset = 0; offset < size_bytes; offset += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, size_bytes - offset));
    source.read_bytes(name, offset, chunk);
    write_at(new_name.value_or(name), offset, chunk);
  }
}

void SafetensorsWriter::commit() {
  for (const auto& [name, slot] : slots_) {
    if (slot.written_bytes == slot.size_bytes) continue;
    fail(ErrorKind::kInternal, "tensor {} has {} bytes, but {} were written", in_quotes(name),
         slot.size_bytes, slot.written_bytes.load());
  }
  file_.write(format_header());
  file_.commit();
}

}  // namespace shardwright
