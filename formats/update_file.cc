#include "shardwright/formats/update_file.h"

#include <set>

#include "shardwright/core/digest.h"
#include "shardwright/core/error.h"
#include "shardwright/formats/safetensors.h"

namespace shardwright {

UpdateFile read_update(const std::filesystem::path& path) {
  const SafetensorsFile file(path);
  const auto require = [&](bool holds, const char* verb, const std::string& name) {
    if (holds) return;
    refuse(
        "{} {} {}, but an update has <table>.ids and <table>.rows for each of its tables, and "
        "nothing else",
        file.origin(), verb, in_quotes(name));
  };
  UpdateFile update;
  Digest digest;
  const auto read = [&](const std::string& name) {
    require(file.find(name).has_value(), "lacks", name);
    Tensor tensor = file.read_tensor(name);
    digest.add(name)
        .add(tensor.view.type)
        .add({tensor.view.data, static_cast<size_t>(tensor.view.size_bytes())});
    return tensor;
  };
  std::set<std::string> seen;
  for (const std::string& name : file.names()) {
    require(name.ends_with(".ids") || name.ends_with(".rows"), "has", name);
    const std::string table = name.substr(0, name.rfind('.'));
    if (seen.insert(table).second)
      update.tables.push_back({table, read(table + ".ids"), read(table + ".rows")});
  }
  update.digest = digest.value();
  return update;
}

}  // namespace shardwright
