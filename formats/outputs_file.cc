#include "shardwright/formats/outputs_file.h"

#include "shardwright/formats/json_writer.h"
#include "shardwright/formats/safetensors.h"

namespace shardwright {

void write_outputs(const std::filesystem::path& path, std::span<const NamedOutput> outputs) {
  const auto for_each_tensor = [&](const auto& visit) {
    for (const NamedOutput& output : outputs) {
      visit(output.full_name, output.values);
      if (output.lengths) visit(output.full_name + ".lengths", *output.lengths);
    }
  };
  std::vector<TensorSpec> tensors;
  for_each_tensor([&](const std::string& name, const TensorView& view) {
    tensors.push_back(TensorSpec::of(name, view));
  });
  JsonWriter keys;
  keys.begin_array(JsonLayout::kOneLine);
  for (const NamedOutput& output : outputs) keys.value(output.full_name);

  SafetensorsWriter writer(path, std::move(tensors), {{"keys", keys.end().finish()}});
  for_each_tensor(
      [&](const std::string& name, const TensorView& view) { writer.append(name, view); });
  writer.commit();
}

}  // namespace shardwright
