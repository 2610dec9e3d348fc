#include "shardwright/tests/support/checkpoint_edits.h"

#include <fstream>
#include <stdexcept>

#include "shardwright/formats/json_writer.h"
#include "shardwright/formats/safetensors.h"

namespace shardwright {

void flip_bit(const std::filesystem::path& file, int64_t offset, int bit) {
  std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = stream.seekg(offset).get();
  if (!stream.seekp(offset).put(static_cast<char>(byte ^ 1 << bit)).flush()) {
    throw std::runtime_error("cannot change " + file.native());
  }
}

void flip_bit_of_tensor(const std::filesystem::path& file, const std::string& tensor,
                        int64_t offset) {
  const SafetensorsHeader header = read_safetensors_header(InputFile(file));
  for (const TensorSpec& other : header.tensors) {
    if (other.name == tensor) return flip_bit(file, header.data_offset + offset);
    offset += other.size_bytes;
  }
  throw std::runtime_error("no tensor " + tensor);
}

std::filesystem::path split_into_files(const std::filesystem::path& file, int parts) {
  const Metadata metadata = read_safetensors_header(InputFile(file)).metadata;
  const SafetensorsFile whole(file);
  JsonWriter index;
  index.begin_object().key("metadata").begin_object().end().key("weight_map").begin_object();
  for (int part = 0; part < parts; ++part) {
    const std::filesystem::path path = file.native() + "-" + std::to_string(part);
    std::vector<TensorSpec> tensors;
    for (size_t t = part; t < whole.tensors().size(); t += parts)
      tensors.push_back(whole.tensors()[t]);
    SafetensorsWriter writer(path, tensors, metadata);
    for (const TensorSpec& tensor : tensors) {
      writer.copy_from(whole, tensor.name);
      index.field(tensor.name, path.filename().native());
    }
    writer.commit();
  }
  std::filesystem::path path = file.native() + ".safetensors.index.json";
  write_text_file(path, index.end().end().finish());
  return path;
}

}  // namespace shardwright
