#include "shardwright/sharding/store/resident_source.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <numeric>
#include <utility>

#include "shardwright/core/error.h"
#include "shardwright/quant/checkpoint_names.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/quant/id_index_builder.h"
#include "shardwright/quant/row_codec.h"

namespace shardwright {
namespace {

void gather_rows(const ResidentTable& table, int64_t begin, const MutableTensorView& out) {
  std::memset(out.data, 0, out.size_bytes());
  for (const ResidentShard& part : table.shards) {
    const int64_t first = std::max(begin, part.shard.row_offset);
    const int64_t count =
        std::min(begin + out.rows(), part.shard.row_offset + part.shard.rows) - first;
    if (count <= 0) continue;
    Tensor stored;
    if (part.row_memory == nullptr) {
      std::vector<int64_t> rows(count);
      std::iota(rows.begin(), rows.end(), first);
      stored = part.store->read_rows(rows);
    } else {
      stored = {part.rows(first, count)};
    }
    if (stored.view.device.type != DeviceType::kCpu) {
      stored = cuda::copy_to_host(stored.view, *cuda::open_gpu(part.device.index).stream());
    }
    copy_columns({table.table.config->type(), 0, part.shard.column_offset, part.shard.columns},
                 stored.view, out.slice_rows(first - begin, count));
  }
}

class ResidentSource final : public WeightSource {
 public:
  ResidentSource(std::shared_ptr<const Version> version,
                 std::shared_ptr<PhaseFairMutex> weights_mutex)
      : version_(std::move(version)),
        weights_mutex_(std::move(weights_mutex)),
        row_updates_(version_->id.updates) {
    for (const ResidentTable& table : version_->weights->tables()) {
      const TableConfig& config = *table.table.config;
      const std::string prefix = table_prefixes(table.table).front();
      const int64_t width = checkpoint_row_bytes(config.type(), config.embedding_dim);
      entries_[prefix + kWeightSuffix] = {{ScalarType::kUInt8, {config.rows(), width}}, &table};
      const ResidentShard& any = table.shards.front();
      if (table.has_remapping) add_vector(prefix + kRemappingSuffix, any.remapping(config));
      if (config.id_map) add_id_map(table);
      for (size_t f = 0; f < config.max_feature_lengths.size(); ++f) {
        if (config.position_weight_count(f) == 0) continue;
        add_vector(position_weight_names(*table.table.module, config.feature_names[f]).front(),
                   any.position_weight_vector(config, f));
      }
    }
  }

  std::string origin() const override { return "the sharded model"; }

  std::vector<std::string> names() const override {
    std::vector<std::string> result;
    result.reserve(entries_.size());
    for (const auto& [name, entry] : entries_) result.push_back(name);
    return result;
  }

  std::optional<TensorInfo> find(const std::string& name) const override {
    const auto found = entries_.find(name);
    return found == entries_.end() ? std::nullopt : std::optional(found->second.info);
  }

  void read_rows(const std::string& name, int64_t begin, int64_t count,
                 std::byte* out) const override {
    const Entry& entry = entries_.at(name);
    const PhaseFairMutex::ReadLock reading(*weights_mutex_);
    if (version_->id.updates != row_updates_) {
      refuse(
          "the model's rows were updated while its weights were being read; hold updates back, "
          "and read them again");
    }
    if (entry.id_map_tensor) {
      const std::lock_guard lock(id_map_mutex_);
      if (std::exchange(id_map_table_, nullptr) != entry.table) {
        const TableConfig& config = *entry.table->table.config;
        id_map_ =
            id_map_tensors(config, IdIndex::at(entry.table->id_index_on_host().view.data, config));
      }
      id_map_table_ = entry.table;
      std::ranges::copy(
          std::as_bytes(std::span(id_map_[*entry.id_map_tensor]).subspan(begin, count)), out);
    } else if (entry.table != nullptr) {
      gather_rows(*entry.table, begin,
                  MutableTensorView::matrix(out, ScalarType::kUInt8, count, entry.info.shape[1]));
    } else {
      cuda::copy_anywhere(entry.vector.slice_rows(begin, count),
                          MutableTensorView::vector(out, entry.info.type, count));
    }
  }

 private:
  struct Entry {
    TensorInfo info;
    const ResidentTable* table = nullptr;  // For a table's rows. Otherwise:
    TensorView vector;
    std::optional<size_t> id_map_tensor;  // Of `table`, in place of its rows.
  };

  void add_id_map(const ResidentTable& table) {
    const TableConfig& config = *table.table.config;
    std::vector<std::vector<int64_t>> shapes = {
        {config.rows()}, {config.rows()}, {kMostSortedSegments + 1}};
    if (config.id_map->kind == IdMapKind::kHashed) shapes = {{config.rows(), 1}, {1, 1}};
    if (config.id_map->kind == IdMapKind::kKeys) {
      const Tensor index = table.id_index_on_host();
      shapes = {
          {IdIndex::at(index.view.data, config).header->first_free_row - config.id_map->first_row,
           1}};
    }
    const std::vector<std::string> names = id_map_tensor_names(table.table);
    for (size_t i = 0; i < names.size(); ++i) {
      entries_[names[i]] = {{ScalarType::kInt64, shapes[i]}, &table, {}, i};
    }
  }

  void add_vector(const std::string& name, const TensorView& view) {
    entries_[name] = {{view.type, {view.rows()}}, nullptr, view};
  }

  const std::shared_ptr<const Version> version_;
  const std::shared_ptr<PhaseFairMutex> weights_mutex_;
  const int64_t row_updates_;
  std::map<std::string, Entry> entries_;

  // The tensors of the id map that was read last.
  mutable std::mutex id_map_mutex_;
  mutable const ResidentTable* id_map_table_ = nullptr;
  mutable std::vector<std::vector<int64_t>> id_map_;
};

}  // namespace

std::shared_ptr<const WeightSource> as_weight_source(
    std::shared_ptr<const Version> version, std::shared_ptr<PhaseFairMutex> weights_mutex) {
  return std::make_shared<ResidentSource>(std::move(version), std::move(weights_mutex));
}

}  // namespace shardwright
