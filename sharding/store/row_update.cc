#include "shardwright/sharding/store/row_update.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <span>
#include <string>

#include "shardwright/core/error.h"
#include "shardwright/core/find_table.h"
#include "shardwright/quant/cpu/quantize_rows.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/sharding/store/gpu_ranks.h"

namespace shardwright {
namespace {

// With contiguous rows. `copy` keeps it alive, if it had to be made.
TensorView on_host(const TensorView& view, Tensor& copy) {
  if (view.device.type != DeviceType::kCpu) {
    cuda::Gpu& gpu = cuda::open_gpu(view.device.index);
    gpu.synchronize();  // Whichever stream wrote it.
    copy = cuda::copy_to_host(view, *gpu.new_stream());
  } else if (!view.rows_are_contiguous()) {
    copy = contiguous_copy(view);
  } else {
    return view;
  }
  return copy.view;
}

[[noreturn]] void refuse_row(TableRef table, int64_t id, const TensorView& values) {
  for (int64_t c = 0; c < values.rows(); ++c) {
    if (std::isfinite(float_at(values, c))) continue;
    refuse("{}: the new row of id {} has {} in column {}; weights must be finite", table.label(),
           id, float_at(values, c), c);
  }
  refuse("{}: as {}, the new row of id {} would overflow fp16, whose limit is 65504; clip the row",
         table.label(), table.config->type(), id);
}

struct Target {
  int64_t row = 0;    // Of the table.
  int64_t entry = 0;  // Of the update.
};

// By ascending row. Of several entries for one row, only the last is left.
std::vector<Target> list_targets(const TensorView& rows) {
  std::vector<Target> targets;
  targets.reserve(rows.rows());
  for (int64_t i = rows.rows() - 1; i >= 0; --i) {
    if (const int64_t row = index_at(rows, i); row != kPrunedId) targets.push_back({row, i});
  }
  std::ranges::stable_sort(targets, {}, &Target::row);
  targets.erase(std::ranges::unique(targets, {}, &Target::row).begin(), targets.end());
  return targets;
}

}  // namespace

RowUpdate quantize_update(const Model& model, std::string_view table_name, const TensorView& ids,
                          const TensorView& rows) {
  const std::vector<TableRef> tables = list_tables(model);
  RowUpdate update{find_table(tables, table_name)};
  const TableRef table = tables[update.table];
  const int64_t count = ids.rows();
  const int64_t dim = table.config->embedding_dim;
  if (!is_index_type(ids.type) || ids.dims != 1) {
    refuse("{}: the ids to update are {}, but must be an int32 or int64 vector", table.label(),
           describe_tensor(ids));
  }
  if (!is_output_type(rows.type) || rows.dims != 2 || rows.rows() != count ||
      rows.columns() != dim) {
    refuse("{}: the new rows are {}, but for {} must be fp32, fp16 or bf16 [{}, {}]", table.label(),
           describe_tensor(rows), counted(count, "id"), count, dim);
  }
  if (count == 0) return update;

  Tensor copy;
  const TensorView host_ids = on_host(ids, copy);
  update.ids.resize(count);
  for (int64_t i = 0; i < count; ++i) update.ids[i] = index_at(host_ids, i);

  const TensorView values = on_host(rows, copy);
  const DataType type = table.config->type();
  const int64_t width = row_bytes(type, dim);
  update.rows.resize(count * width);
  const int64_t bad = quantize_rows(
      type, values, MutableTensorView::matrix(update.rows.data(), ScalarType::kUInt8, count, width),
      nullptr);
  if (bad >= 0) refuse_row(table, update.ids[bad], values.row(bad));
  return update;
}

void check_ids(const ResidentWeights& weights, const RowUpdate& update) {
  const TableShards& table = weights.map()->tables.at(update.table);
  for (const int64_t id : update.ids) {
    if (table.ids.contains(id) || table.ids.id_count == IdSpace::kAllIds) continue;
    refuse("{}: id {} cannot be updated, because its ids are 0 to {}", table.table.label(), id,
           table.ids.last_id());
  }
}

std::vector<size_t> tables_written(const ResidentWeights& weights, size_t table) {
  const std::vector<ResidentTable>& tables = weights.tables();
  std::vector<size_t> written;
  for (size_t t = 0; t < tables.size(); ++t) {
    if (tables[t].tie_owner == tables.at(table).tie_owner && !tables[t].shares_rows) {
      written.push_back(t);
    }
  }
  return written;
}

int64_t StagedRows::add(const RowUpdate& update) {
  check_ids(*weights_, update);
  int64_t pruned_ids = 0;
  for (const size_t table : tables_written(*weights_, update.table))
    pruned_ids += stage(table, update);
  return pruned_ids;
}

void StagedRows::finish() {
  for (const auto& [table, keys] : id_maps_) {
    std::ranges::move(keys.prepare_writes(), std::back_inserter(writes_));
    if (keeps_old_rows_) std::ranges::move(keys.prepare_undoing(), std::back_inserter(undoing_));
  }
  id_maps_.clear();
}

std::vector<int64_t> StagedRows::rows_of(size_t table, const RowUpdate& update) {
  const ResidentTable& held = weights_->tables()[table];
  if (held.table.config->id_map) {
    return id_maps_.try_emplace(table, *weights_, held).first->second.rows_of(update.ids);
  }
  std::vector<int64_t> buffer(update.ids.size());
  const TensorView rows = held.mapper->map(view_of(update.ids), buffer, false);
  return {rows.as<int64_t>(), rows.as<int64_t>() + rows.rows()};
}

int64_t StagedRows::stage(size_t table, const RowUpdate& update) {
  const ResidentTable& held = weights_->tables()[table];
  const TableShards& layout = weights_->map()->tables[table];
  const TableConfig& config = *held.table.config;
  if (held.first_held() == nullptr || update.ids.empty()) return 0;

  const std::vector<int64_t> mapped = rows_of(table, update);
  const TensorView rows = view_of(mapped);
  const std::vector<Target> targets = list_targets(rows);
  const TensorView whole = TensorView::matrix(update.rows.data(), ScalarType::kUInt8, rows.rows(),
                                              row_bytes(config.type(), config.embedding_dim));

  for (size_t s = 0; s < layout.shards.size(); ++s) {
    const Shard& shard = layout.shards[s];
    ShardStore* const store = held.stores[layout.set_of_shard[s]].get();
    const std::span own(
        std::ranges::lower_bound(targets, shard.row_offset, {}, &Target::row),
        std::ranges::lower_bound(targets, shard.row_offset + shard.rows, {}, &Target::row));
    if (store == nullptr || own.empty()) continue;
    std::vector<int64_t> numbers;
    const Tensor bytes =
        Tensor::matrix(ScalarType::kUInt8, std::ssize(own), store->shape().row_stride_bytes);
    std::memset(bytes.view.data, 0, bytes.view.size_bytes());
    for (const Target& target : own) {
      copy_columns({config.type(), shard.column_offset, 0, shard.columns},
                   whole.slice_rows(target.entry, 1),
                   bytes.view.slice_rows(std::ssize(numbers), 1));
      numbers.push_back(target.row);
    }
    if (keeps_old_rows_) {
      undoing_.push_back(store->prepare_write(numbers, store->read_rows(numbers)));
    }
    writes_.push_back(store->prepare_write(std::move(numbers), bytes));
  }
  return std::ranges::count(mapped, kPrunedId);
}

void StagedRows::run(const std::vector<ShardStore::Write>& writes) const {
  GpuRanks* const gpus = weights_->gpus();
  if (gpus != nullptr) gpus->synchronize();
  for (const ShardStore::Write& write : writes) write();
  if (gpus != nullptr) gpus->synchronize();
}

}  // namespace shardwright
