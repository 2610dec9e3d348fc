// New rows on their way into shards. All that can fail is done before the first byte is written.

#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "shardwright/sharding/store/new_keys.h"
#include "shardwright/sharding/store/resident_weights.h"

namespace shardwright {

// Some of one table's rows, whole and quantized. It does not depend on the plan.
struct RowUpdate {
  size_t table = 0;
  std::vector<int64_t> ids;
  std::vector<std::byte> rows;  // row_bytes() for each id.
};

// Takes the arguments of ShardedModel::update_rows(), and checks all but the ids' range.
RowUpdate quantize_update(const Model& model, std::string_view table, const TensorView& ids,
                          const TensorView& rows);

// Throws for an id outside its table. That depends on whether the weights came with a remapping.
void check_ids(const ResidentWeights& weights, const RowUpdate& update);

// The table and those tied to it, apart from any that share another's rows.
std::vector<size_t> tables_written(const ResidentWeights& weights, size_t table);

// Updates cut to fit the shards that this process holds, each part on its shard's device.
class StagedRows {
 public:
  enum class OldRows { kDropped, kKept };

  // `weights` must outlive it, and not change until finish().
  explicit StagedRows(const ResidentWeights& weights, OldRows old_rows = OldRows::kDropped)
      : weights_(&weights), keeps_old_rows_(old_rows == OldRows::kKept) {}

  // Returns the ids that have no row, which is 0 if this process holds no part of the table.
  int64_t add(const RowUpdate& update);
  // Call it after the last add().
  void finish();

  // No request may be running. It first waits for the work that earlier ones left on GPUs.
  void write() const { run(writes_); }
  // Likewise. It puts back what write() replaced, if the old rows were kept. The two may alternate.
  void undo() const { run(undoing_); }

 private:
  void run(const std::vector<ShardStore::Write>& writes) const;
  int64_t stage(size_t table, const RowUpdate& update);
  std::vector<int64_t> rows_of(size_t table, const RowUpdate& update);

  const ResidentWeights* weights_;
  bool keeps_old_rows_;
  std::map<size_t, NewKeys> id_maps_;  // By table.
  std::vector<ShardStore::Write> writes_;
  std::vector<ShardStore::Write> undoing_;
};

}  // namespace shardwright
