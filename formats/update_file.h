// New rows for some tables: safetensors with "<table>.ids" and "<table>.rows" for each.

#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "shardwright/core/tensor_view.h"

namespace shardwright {

struct UpdateFile {
  struct Table {
    std::string name;
    Tensor ids;
    Tensor rows;
  };

  std::vector<Table> tables;  // In the file's order.
  uint64_t digest = 0;        // Of all that they hold.
};

UpdateFile read_update(const std::filesystem::path& path);

}  // namespace shardwright
