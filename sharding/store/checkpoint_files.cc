#include "shardwright/sharding/store/checkpoint_files.h"

#include <utility>

#include "shardwright/quant/table_chunks.h"
#include "shardwright/sharding/store/mapped_store.h"

namespace shardwright {
namespace {

FileShard locate(const TableReader& reader, const ResidentShard& part, std::string_view purpose) {
  const TableConfig& config = *reader.table().config;
  return {part.shape(config), part.shard, config.embedding_dim, reader.find_in_files(purpose),
          reader.table().label()};
}

}  // namespace

CheckpointFiles::CheckpointFiles(const FileOptions& options, std::shared_ptr<const Model> model)
    : options_(options), model_(std::move(model)) {}

std::shared_ptr<DiskStore> CheckpointFiles::open_on_disk(const TableReader& reader,
                                                         const ResidentShard& part) {
  FileShard shard = locate(reader, part, "spill to disk");
  if (!disk_) disk_.emplace(options_);
  return std::make_shared<DiskStore>(std::move(shard), part.memory, part.cache, *disk_,
                                     chunk_rows(reader));
}

std::shared_ptr<ShardStore> CheckpointFiles::open_mapped(const TableReader& reader, TableRef table,
                                                         const ResidentShard& part) {
  FileShard shard = locate(reader, part, "be mapped");
  std::vector<const MappedFile*> files;
  files.reserve(shard.parts.size());
  for (const TableReader::RowPart& each : shard.parts) {
    files.push_back(&mappings_.try_emplace(each.tensor.file.get(), each.tensor.file).first->second);
  }
  unchecked_.push_back(std::make_shared<BackgroundCheck::Rows>(
      reader.detach(table), model_, part.shard.row_offset, part.shard.rows));
  return std::make_shared<MappedStore>(std::move(shard), std::move(files), unchecked_.back(),
                                       [this] {
                                         if (check_) check_->keep_running();
                                       });
}

void CheckpointFiles::start_check() {
  if (!unchecked_.empty()) check_.emplace(std::move(unchecked_));
}

}  // namespace shardwright
