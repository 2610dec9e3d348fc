#include "shardwright/core/shard_check.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <utility>

#include <fmt/format.h>

namespace shardwright {
namespace {

// One direction of a table.
struct Axis {
  std::string_view noun;
  int64_t extent;
  int64_t Block::* offset;
  int64_t Block::* size;

  std::string range(int64_t begin, int64_t end) const {
    if (end - begin == 1) return fmt::format("{} {}", noun, begin);
    return fmt::format("{}s {} to {}", noun, begin, end - 1);
  }
};

// Whether TorchRec reports `width` for this table: it measures the stored tensor, in codes for the
// integer types and in bytes for the float ones, so padding, scale and bias count as columns.
bool is_stored_width(const TableConfig& table, int64_t width) {
  const DataType type = table.type();
  const int64_t padded = checkpoint_row_bytes(type, table.embedding_dim);
  if (has_scale_and_bias(type)) return width == padded * 8 / bits_per_value(type);
  return width == padded || width == row_bytes(type, table.embedding_dim);
}

class ShardChecker {
 public:
  ShardChecker(const TableConfig& table, const TableSharding& entry, int world_size)
      : table_(table), entry_(entry), world_size_(world_size), ranks_(entry.ranks) {}

  ShardCheck run() && {
    check_ranks();
    if (ranks_.empty() || (!entry_.shards.empty() && !has_one_shard_per_rank())) return finish();
    if (entry_.shards.empty()) {
      shards_ = even_shards(table_, entry_.sharding_type, ranks_);
    } else {
      for (size_t i = 0; i < ranks_.size(); ++i) shards_.push_back({entry_.shards[i], ranks_[i]});
    }
    state_storage();
    if (sizes_are_sane() && unpad_widths()) {
      check_axis({"row", table_.rows(), &Block::row_offset, &Block::rows},
                 is(ShardingType::kRowWise));
      check_axis({"column", table_.embedding_dim, &Block::column_offset, &Block::columns},
                 is(ShardingType::kColumnWise));
    }
    return finish();
  }

 private:
  bool is(ShardingType type) const { return entry_.sharding_type == type; }

  template <typename... Args>
  void fault(fmt::format_string<Args...> format, Args&&... args) {
    faults_.push_back(fmt::format(format, std::forward<Args>(args)...));
  }

  ShardCheck finish() {
    if (!faults_.empty()) shards_.clear();
    return {std::move(faults_), std::move(shards_)};
  }

  void check_ranks() {
    if (ranks_.empty() && is(ShardingType::kReplicated)) {
      ranks_.resize(world_size_);
      std::iota(ranks_.begin(), ranks_.end(), 0);
    }
    if (ranks_.empty()) fault("ranks is empty; each shard needs a rank");
    if (is(ShardingType::kTableWise) && ranks_.size() > 1) {
      fault("table_wise takes one rank, but ranks lists {}", ranks_.size());
    }
    std::vector<int> sorted = ranks_;
    std::ranges::sort(sorted);
    for (size_t i = 0; i < sorted.size(); ++i) {
      if (i > 0 && sorted[i] == sorted[i - 1]) {
        const bool reported = i > 1 && sorted[i] == sorted[i - 2];
        if (is(ShardingType::kReplicated) && !reported) {
          fault("rank {} holds two replicas", sorted[i]);
        }
      } else if (sorted[i] < 0 || sorted[i] >= world_size_) {
        fault("rank {} does not exist; with world_size {}, ranks are 0 to {}", sorted[i],
              world_size_, world_size_ - 1);
      }
    }
  }

  bool has_one_shard_per_rank() {
    if (entry_.shards.size() == ranks_.size()) return true;
    fault("{} but {}; shard i goes to ranks[i]", counted(std::ssize(entry_.shards), "shard"),
          counted(std::ssize(ranks_), "rank"));
    return false;
  }

  void state_storage() {
    const std::vector<ShardStorage>& storage = entry_.storage;
    if (storage.size() > 1 && storage.size() != shards_.size()) {
      return fault("storage has {} entries for {}; give one for each, or one for all",
                   storage.size(), counted(std::ssize(shards_), "shard"));
    }
    for (size_t i = 0; i < shards_.size() && !storage.empty(); ++i) {
      if (shards_[i].rows > 0) shards_[i].storage = storage[storage.size() == 1 ? 0 : i];
    }
  }

  bool sizes_are_sane() {
    for (size_t i = 0; i < shards_.size(); ++i) {
      const Shard& shard = shards_[i];
      if (std::min({shard.row_offset, shard.column_offset, shard.rows, shard.columns}) < 0) {
        fault("shard {} has offsets [{}, {}] and sizes [{}, {}]; none may be negative", i,
              shard.row_offset, shard.column_offset, shard.rows, shard.columns);
        return false;
      }
      if (shard.columns == 0) {
        fault("shard {} has no columns; the table has {} to share among {}", i,
              table_.embedding_dim, counted(std::ssize(shards_), "shard"));
        return false;
      }
    }
    return true;
  }

  bool unpad_widths() {
    int64_t width = 0;
    for (const Shard& shard : shards_) {
      width = std::max(width, saturating_add(shard.column_offset, shard.columns));
    }
    if (!is_stored_width(table_, width)) return true;
    if (std::ranges::all_of(shards_, [&](const Shard& s) { return s.columns == width; })) {
      for (Shard& shard : shards_) shard.columns = table_.embedding_dim;
      return true;
    }
    fault(
        "the columns were cut on a width of {}, which is how wide TorchRec stores {} rows of "
        "embedding_dim {}; export the plan from a model with quant_state_dict_split_scale_bias, or "
        "cut columns 0 to {}",
        width, table_.type(), table_.embedding_dim, table_.embedding_dim - 1);
    return false;
  }

  void check_axis(const Axis& axis, bool is_cut) {
    if (is_cut) return check_tiling(axis);
    for (size_t i = 0; i < shards_.size(); ++i) {
      if (shards_[i].*axis.offset == 0 && shards_[i].*axis.size == axis.extent) continue;
      fault("shard {} has {} from offset {}, but a {} shard must have all {}", i,
            counted(shards_[i].*axis.size, axis.noun), shards_[i].*axis.offset,
            entry_.sharding_type, axis.extent);
    }
  }

  void check_tiling(const Axis& axis) {
    std::vector<std::pair<int64_t, int64_t>> ranges;
    for (const Shard& shard : shards_) {
      if (shard.*axis.size == 0) continue;
      ranges.emplace_back(shard.*axis.offset, saturating_add(shard.*axis.offset, shard.*axis.size));
    }
    std::ranges::sort(ranges);
    int64_t covered = 0;
    for (const auto& [begin, end] : ranges) {
      if (begin > covered && covered < axis.extent) {
        fault("no shard holds {}", axis.range(covered, std::min(begin, axis.extent)));
      }
      if (begin < covered) fault("shards overlap at {}", axis.range(begin, std::min(end, covered)));
      covered = std::max(covered, end);
    }
    if (covered < axis.extent) fault("no shard holds {}", axis.range(covered, axis.extent));
    if (covered > axis.extent) {
      fault("a shard reaches {} {}, but the table has {}", axis.noun, covered - 1,
            counted(axis.extent, axis.noun));
    }
  }

  const TableConfig& table_;
  const TableSharding& entry_;
  int world_size_;
  std::vector<int> ranks_;
  std::vector<Shard> shards_;
  std::vector<std::string> faults_;
};

}  // namespace

ShardCheck check_shards(const TableConfig& table, const TableSharding& entry, int world_size) {
  return ShardChecker(table, entry, world_size).run();
}

}  // namespace shardwright
