#include <algorithm>
#include <map>
#include <mutex>
#include <unordered_set>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/digest.h"
#include "shardwright/core/error.h"
#include "shardwright/core/interrupt.h"
#include "shardwright/formats/checksum_verifier.h"
#include "shardwright/formats/json.h"
#include "shardwright/formats/safetensors.h"

namespace shardwright {
namespace {

constexpr size_t kMostOpenFiles = 64;

bool is_index(const std::filesystem::path& path) {
  return path.native().ends_with(".safetensors.index.json");
}

struct StoredTensor {
  const InputFile& file;
  int64_t offset;
  const TensorSpec& spec;
  const ChecksumVerifier* verifier;  // May be null.
};

void read_verified(const StoredTensor& tensor, int64_t offset, std::span<std::byte> out) {
  const auto read = [&](int64_t from, std::span<std::byte> to) {
    tensor.file.read_at(tensor.offset + from, to);
  };
  if (tensor.verifier == nullptr) return read(offset, out);
  tensor.verifier->read({tensor.spec, tensor.file.path(), read}, offset, out);
}

}  // namespace

struct SafetensorsFile::HeldFiles {
  std::mutex mutex;
  std::map<size_t, std::shared_ptr<const InputFile>> files;
};

bool is_safetensors(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  return is_index(path) || starts_like_safetensors(InputFile(path).read_text(0, 16));
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : origin_(printable(path.native())), held_(std::make_shared<HeldFiles>()) {
  if (is_index(path)) {
    index_ = path;
    add_indexed_files(path);
    require_one_version();
  } else {
    Parsed parsed;
    add_file(path, parsed);
  }
}

std::string SafetensorsFile::content_digest() const {
  uint64_t sum = 0;  // So that it does not matter how tensors are ordered, or spread over files.
  for (const auto& [name, location] : locations_) {
    const ChecksumVerifier* verifier = verifier_of(location);
    if (verifier == nullptr) return {};
    sum += Digest().add(name).add(std::as_bytes(verifier->checksums_of(name))).value();
  }
  return std::to_string(sum);
}

void SafetensorsFile::add_file(const std::filesystem::path& path, Parsed& parsed) {
  check_interrupt();
  SafetensorsHeader header = read_safetensors_header(files_.emplace_back(path));
  if (files_.size() > kMostOpenFiles) files_.back().close_between_reads();
  std::shared_ptr<const ChecksumVerifier>& verifier = verifiers_.emplace_back();
  if (auto checksums = header.metadata.extract(kChecksumsMetadataKey)) {
    const auto [entry, is_new] = parsed.try_emplace(std::move(checksums.mapped()));
    if (is_new) entry->second = std::make_shared<ChecksumVerifier>(entry->first, path);
    verifier = entry->second;
    verifier->verify_metadata(header.metadata, path);
  }
  metadata_.merge(header.metadata);  // The first file's value stays.
  int64_t offset = header.data_offset;
  for (TensorSpec& tensor : header.tensors) {
    const auto [entry, is_new] =
        locations_.try_emplace(tensor.name, Location{tensors_.size(), files_.size() - 1, offset});
    if (!is_new) {
      refuse("{}: tensor {} is in both {} and {}", origin_, in_quotes(tensor.name),
             in_quotes(files_[entry->second.file].path().native()), in_quotes(path.native()));
    }
    offset += tensor.size_bytes;
    tensors_.push_back(std::move(tensor));
  }
}

void SafetensorsFile::add_indexed_files(const std::filesystem::path& index) {
  const std::vector<JsonValue> entries = read_json_file(index).at("weight_map").members();
  std::map<std::string, size_t> file_by_name;
  Parsed parsed;
  for (const JsonValue& entry : entries) {
    const std::string name = entry.as_string();
    // Or an index from elsewhere could have any file on this machine copied into an output.
    const std::filesystem::path relative = std::filesystem::path(name).lexically_normal();
    if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
      entry.reject_as_not("the name of a file in the index's folder");
    }
    const auto [file, is_new] = file_by_name.try_emplace(relative, files_.size());
    if (is_new) add_file(index.parent_path() / relative, parsed);
    const auto location = locations_.find(std::string(entry.key()));
    if (location == locations_.end() || location->second.file != file->second) {
      entry.reject("{} has no such tensor", in_quotes(name));
    }
  }
}

// Files that were cut from one checkpoint each carry all of its checksums, and so show if only some
// of them have been replaced.
void SafetensorsFile::require_one_version() const {
  std::unordered_set<const ChecksumVerifier*> seen = {nullptr};
  for (size_t f = 0; f < files_.size(); ++f) {
    const ChecksumVerifier* other = verifiers_[f].get();
    if (!seen.insert(other).second) continue;
    for (const std::string& name : other->tensors()) {
      const auto location = locations_.find(name);
      const ChecksumVerifier* own =
          location == locations_.end() ? nullptr : verifier_of(location->second);
      if (own == nullptr ||
          std::ranges::equal(own->checksums_of(name), other->checksums_of(name))) {
        continue;
      }
      const auto [first, second] = std::minmax(location->second.file, f);
      refuse(
          "{}: {} and {} are parts of different checkpoints, whose tensor {} differs; copy all the "
          "files again",
          origin_, in_quotes(files_[first].path().native()),
          in_quotes(files_[second].path().native()), in_quotes(name));
    }
  }
}

const ChecksumVerifier* SafetensorsFile::verifier_of(const Location& location) const {
  const ChecksumVerifier* verifier = verifiers_[location.file].get();
  return verifier != nullptr && verifier->covers(tensors_[location.tensor].name) ? verifier
                                                                                 : nullptr;
}

const SafetensorsFile::Location& SafetensorsFile::locate(const std::string& name) const {
  const auto found = locations_.find(name);
  if (found == locations_.end()) refuse("{} has no tensor {}", origin_, in_quotes(name));
  return found->second;
}

std::vector<std::string> SafetensorsFile::names() const {
  std::vector<std::string> names(tensors_.size());
  std::ranges::transform(tensors_, names.begin(), &TensorSpec::name);
  return names;
}

std::vector<std::filesystem::path> SafetensorsFile::paths() const {
  std::vector<std::filesystem::path> paths(files_.size());
  std::ranges::transform(files_, paths.begin(), &InputFile::path);
  if (!index_.empty()) paths.push_back(index_);
  return paths;
}

std::optional<TensorInfo> SafetensorsFile::find(const std::string& name) const {
  if (!locations_.contains(name)) return std::nullopt;
  const TensorSpec& tensor = spec(name);
  return TensorInfo{tensor.type(), tensor.shape};
}

void SafetensorsFile::read_rows(const std::string& name, int64_t begin, int64_t count,
                                std::byte* out) const {
  const TensorSpec& tensor = spec(name);
  if (begin < 0 || count < 0 || count > tensor.rows() - begin) {
    fail(ErrorKind::kInternal, "{}: cannot read {} from row {} of {}, which is {}", origin_,
         counted(count, "row"), begin, in_quotes(name), tensor.describe());
  }
  const int64_t row_bytes = tensor.row_bytes();
  read_bytes(name, begin * row_bytes, {out, static_cast<size_t>(count * row_bytes)});
}

void SafetensorsFile::read_bytes(const std::string& name, int64_t offset,
                                 std::span<std::byte> out) const {
  const Location& location = locate(name);
  const int64_t size_bytes = tensors_[location.tensor].size_bytes;
  if (offset < 0 || std::ssize(out) > size_bytes - offset) {
    fail(ErrorKind::kInternal, "{}: cannot read {} bytes from byte {} of {}, which has {}", origin_,
         out.size(), offset, in_quotes(name), size_bytes);
  }
  read_verified(
      {files_[location.file], location.offset, tensors_[location.tensor], verifier_of(location)},
      offset, out);
}

std::optional<TensorInFile> SafetensorsFile::find_in_file(const std::string& name) const {
  const Location& location = locate(name);
  const std::lock_guard lock(held_->mutex);
  std::shared_ptr<const InputFile>& file = held_->files[location.file];
  if (!file) file = std::make_shared<const InputFile>(files_[location.file].reopen());
  return TensorInFile{
      file, location.offset,
      [file, first = location.offset, tensor = tensors_[location.tensor],
       verifier = verifier_of(location) == nullptr ? nullptr : verifiers_[location.file]](
          int64_t offset, std::span<std::byte> out) {
        read_verified({*file, first, tensor, verifier.get()}, offset, out);
      }};
}

void SafetensorsFile::verify(const std::string& name) const {
  if (verifier_of(locate(name)) == nullptr) return;
  const Blocks blocks(spec(name), kLeastBlockBytes);
  std::vector<std::byte> bytes;
  for (int64_t block = 0; block < blocks.count(); ++block) {
    bytes.resize(blocks.bytes_of(block));
    read_bytes(name, blocks.offset_of(block), bytes);
  }
}

Tensor SafetensorsFile::read_tensor(const std::string& name) const {
  const TensorSpec& stored = spec(name);
  const std::vector<int64_t>& shape = stored.shape;
  if (stored.type() == ScalarType::kOther || shape.empty() || shape.size() > 2) {
    refuse("{}: tensor {} is {}, but must be a vector or a matrix of a supported type", origin_,
           in_quotes(name), stored.describe());
  }
  if (const int64_t room = host_device().available_bytes(); stored.size_bytes > room) {
    fail(ErrorKind::kUnavailable, "{}: tensor {} takes {}, but this machine has {} free", origin_,
         in_quotes(name), format_bytes(stored.size_bytes), format_bytes(room));
  }
  Tensor tensor = shape.size() == 1 ? Tensor::vector(stored.type(), shape[0])
                                    : Tensor::matrix(stored.type(), shape[0], shape[1]);
  read_bytes(name, 0, {tensor.view.data, static_cast<size_t>(stored.size_bytes)});
  return tensor;
}

}  // namespace shardwright
