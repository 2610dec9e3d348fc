#include "shardwright/sharding/store/row_update.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>
#include <string>

#include "shardwright/core/error.h"
#include "shardwright/core/wrapped_names.h"
#include "shardwright/quant/cpu/quantize_rows.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/sharding/store/gpu_ranks.h"

namespace shardwright {

size_t find_table(std::span<const TableRef> tables, std::string_view name) {
  // By full name, by short name, and by full name but for wrappers.
  std::array<std::vector<size_t>, 3> matches;
  for (size_t t = 0; t < tables.size(); ++t) {
    const std::string& own = tables[t].config->name;
    if (!name.ends_with(own)) continue;
    const std::string_view before = name.substr(0, name.size() - own.size());
    if (before.empty()) matches[1].push_back(t);
    if (!before.ends_with('/')) continue;
    const std::string_view path = before.substr(0, before.size() - 1);
    if (path == tables[t].module->path) matches[0].push_back(t);
    if (without_wrappers(path) == without_wrappers(tables[t].module->path)) matches[2].push_back(t);
  }
  const auto* found = std::ranges::find_if_not(matches, &std::vector<size_t>::empty);
  if (found == matches.end()) {
    std::vector<std::string_view> known;
    for (const TableRef table : tables) known.emplace_back(table.config->name);
    refuse("the model has no table {}; the nearest is {}", in_quotes(name),
           in_quotes(nearest_word(name, known)));
  }
  if (found->size() == 1) return found->front();
  refuse("several modules have a table {}; use a full name, such as {}", in_quotes(name),
         in_quotes(tables[found->front()].full_name()));
}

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

// The entries of a shard's remapping for these ids.
Tensor remap(const ResidentWeights& weights, const TableConfig& config, const ResidentShard& part,
             const std::vector<int64_t>& ids) {
  const TensorView map = part.remapping(config);
  const int64_t count = std::ssize(ids);
  if (weights.gpus() == nullptr) {
    Tensor rows = Tensor::vector(ScalarType::kInt64, count);
    for (int64_t i = 0; i < count; ++i) rows.view.as<int64_t>()[i] = index_at(map, ids[i]);
    return rows;
  }
  cuda::Stream& stream = *weights.gpus()->at(part.shard.rank).stream;
  const Tensor wanted = cuda::copy_to_gpu(view_of(ids), stream);
  const Tensor rows = cuda::allocate_matrix(map.type, count, 1, stream);
  stream.launch(cuda::CopyKernel{.from = map.data,
                                 .to = rows.view.data,
                                 .rows = count,
                                 .columns = 1,
                                 .element_bytes = element_bytes(map.type),
                                 .from_strides = {1, 1},
                                 .to_strides = {1, 1},
                                 .from_rows = wanted.view.as<int64_t>()});
  return cuda::copy_to_host(rows.view, stream);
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
  const ResidentTable& table = weights.tables().at(update.table);
  const int64_t id_count = table.stripes.front().resident.id_count;
  for (const int64_t id : update.ids) {
    if (id >= 0 && id < id_count) continue;
    refuse("{}: id {} cannot be updated, because its ids are 0 to {}", table.table.label(), id,
           id_count - 1);
  }
}

std::vector<const ResidentTable*> tables_written(const ResidentWeights& weights, size_t table) {
  std::vector<const ResidentTable*> written;
  const size_t owner = weights.tables().at(table).tie_owner;
  for (const ResidentTable& other : weights.tables()) {
    if (other.tie_owner == owner && !other.shares_rows) written.push_back(&other);
  }
  return written;
}

StagedRows::StagedRows(const ResidentWeights& weights, const RowUpdate& update)
    : weights_(&weights) {
  check_ids(weights, update);
  for (const ResidentTable* table : tables_written(weights, update.table)) stage(*table, update);
}

void StagedRows::stage(const ResidentTable& table, const RowUpdate& update) {
  const ResidentWeights& weights = *weights_;
  const TableConfig& config = *table.table.config;
  const auto held = std::ranges::find_if(table.shards, &ResidentShard::memory);
  if (held == table.shards.end() || update.ids.empty()) return;

  const Tensor remapped =
      table.has_remapping ? remap(weights, config, *held, update.ids) : Tensor();
  const TensorView rows = table.has_remapping ? TensorView(remapped.view) : view_of(update.ids);
  for (int64_t i = 0; i < rows.rows(); ++i) pruned_ids_ += index_at(rows, i) == kPrunedId ? 1 : 0;
  const std::vector<Target> targets = list_targets(rows);
  const TensorView whole = TensorView::matrix(update.rows.data(), ScalarType::kUInt8, rows.rows(),
                                              row_bytes(config.type(), config.embedding_dim));

  for (const ResidentShard& part : table.shards) {
    const Shard& shard = part.shard;
    const std::span own(
        std::ranges::lower_bound(targets, shard.row_offset, {}, &Target::row),
        std::ranges::lower_bound(targets, shard.row_offset + shard.rows, {}, &Target::row));
    if (part.memory == nullptr || own.empty()) continue;
    const int64_t count = std::ssize(own);
    Part staged{&part, Tensor::vector(ScalarType::kInt64, count),
                Tensor::matrix(ScalarType::kUInt8, count, part.layout.row_stride_bytes)};
    std::memset(staged.rows.view.data, 0, staged.rows.view.size_bytes());
    for (int64_t i = 0; i < count; ++i) {
      staged.places.view.as<int64_t>()[i] = own[i].row - shard.row_offset;
      copy_columns({config.type(), shard.column_offset, 0, shard.columns},
                   whole.slice_rows(own[i].entry, 1), staged.rows.view.slice_rows(i, 1));
    }
    if (weights.gpus() != nullptr) {
      cuda::Stream& stream = *weights.gpus()->at(shard.rank).stream;
      staged.places = cuda::copy_to_gpu(staged.places.view, stream);
      staged.rows = cuda::copy_to_gpu(staged.rows.view, stream);
      stream.synchronize();
    }
    parts_.push_back(std::move(staged));
  }
}

void StagedRows::write() const {
  GpuRanks* const gpus = weights_->gpus();
  if (gpus != nullptr) gpus->synchronize();
  for (const auto& [part, places, rows] : parts_) {
    const int64_t* const place = places.view.as<int64_t>();
    const int64_t count = rows.view.rows();
    const int64_t stride = part->layout.row_stride_bytes;
    if (gpus == nullptr) {
      for (int64_t i = 0; i < count; ++i) {
        std::memcpy(part->memory + place[i] * stride, rows.view.data + i * stride, stride);
      }
      continue;
    }
    constexpr int64_t kWordBytes = 8;  // Rows on a GPU are padded to 16.
    const int64_t words = stride / kWordBytes;
    gpus->at(part->shard.rank)
        .stream->launch(cuda::CopyKernel{.from = rows.view.data,
                                         .to = part->memory,
                                         .rows = count,
                                         .columns = words,
                                         .element_bytes = kWordBytes,
                                         .from_strides = {words, 1},
                                         .to_strides = {words, 1},
                                         .to_rows = place});
  }
  if (gpus != nullptr) gpus->synchronize();
}

}  // namespace shardwright
