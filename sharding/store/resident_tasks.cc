#include "shardwright/sharding/store/resident_tasks.h"

#include <span>
#include <vector>

namespace shardwright {

ResidentTasks::ResidentTasks(const ResidentWeights& weights, int rank, cuda::Stream& stream) {
  std::vector<cuda::LookupTask> tasks;
  for (int32_t t = 0; t < std::ssize(weights.tables()); ++t) {
    const ResidentTable& table = weights.tables()[t];
    for (int32_t s = 0; s < std::ssize(table.shards); ++s) {
      if (table.shards[s].shard.rank != rank) continue;
      for (int32_t f = 0; f < std::ssize(table.table.config->feature_names); ++f) {
        indices_[{t, f, s}] = static_cast<int32_t>(tasks.size());
        tasks.push_back(ShardUse(weights, {t, f, s}).task);
      }
    }
  }
  const std::span<const std::byte> bytes = std::as_bytes(std::span(tasks));
  memory_ = stream.gpu().allocate(std::ssize(bytes));
  stream.upload(memory_.get(), bytes.data(), std::ssize(bytes));
  stream.synchronize();
}

}  // namespace shardwright
