// One way to look up bags of ids in a checkpoint's only table, which is INT8 and named "t".

#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "shardwright/core/model.h"
#include "shardwright/sharding/types/stats.h"

namespace shardwright::bench {

inline constexpr const char* kWeightName = "ebc.embedding_bags.t.weight";

struct Setup {
  std::filesystem::path checkpoint;
  TableConfig table;
  int64_t bag_length = 0;
  int64_t budget_bytes = 0;
};

class Contender {
 public:
  virtual ~Contender() = default;

  // `out` is fp32 [bags, dim].
  virtual void look_up(const std::vector<int64_t>& ids, std::span<float> out) = 0;
  virtual void use_threads(int /*threads*/) {}
  virtual TableStats stats() const { return {}; }
};

// The rivals only find rows. They sum them with Shardwright's own kernel, so that all give one
// answer.
void pool(const Setup& setup, std::vector<const std::byte*>& rows, std::span<float> out);

std::unique_ptr<Contender> make_mapping(const Setup& setup, bool will_need);

// The database is a folder beside the checkpoint.
void write_rocksdb(const Setup& setup);
std::unique_ptr<Contender> make_rocksdb(const Setup& setup);

}  // namespace shardwright::bench
