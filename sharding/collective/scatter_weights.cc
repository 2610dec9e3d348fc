#include "shardwright/sharding/collective/scatter_weights.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "shardwright/comm/round.h"
#include "shardwright/comm/together.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/quant/id_index_builder.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/sharding/store/rank_buffers.h"

namespace shardwright {
namespace {

// A chunk is what one thread reads at once, and a step what one exchange carries. Sizes follow
// from the model alone, so that every rank knows them.
constexpr int64_t kChunkFloatBytes = int64_t{512} << 10;
constexpr int64_t kStepBytes = int64_t{8} << 20;
constexpr size_t kStepChunks = 64;

enum class ChunkKind { kRows, kRemapping, kIdIndex, kPositionWeights };

// A chunk's bytes for one shard.
struct ShardPart {
  const ResidentShard* shard = nullptr;
  int64_t first = 0;  // Rows, or entries.
  int64_t count = 0;
  int64_t shard_offset = 0;
  int64_t bytes = 0;
  int64_t message_offset = 0;
};

struct Chunk {
  size_t table = 0;
  ChunkKind kind = ChunkKind::kRows;
  int64_t first = 0;  // For position weights, the feature.
  int64_t count = 0;
  std::vector<ShardPart> parts;
  Tensor id_index;  // All of it, on the source.
};

ShardPart part_of(const Chunk& chunk, const TableConfig& config, const ResidentShard& part) {
  ShardPart to{&part, chunk.first, chunk.count};
  if (chunk.kind == ChunkKind::kRows) {
    const int64_t end =
        std::min(chunk.first + chunk.count, part.shard.row_offset + part.shard.rows);
    to.first = std::max(chunk.first, part.shard.row_offset);
    to.count = std::max<int64_t>(end - to.first, 0);
    to.shard_offset = (to.first - part.shard.row_offset) * part.layout.row_stride_bytes;
    to.bytes = to.count * part.layout.row_stride_bytes;
  } else if (chunk.kind == ChunkKind::kRemapping) {
    const int64_t entry_bytes = element_bytes(remapping_type(config));
    to.shard_offset = part.layout.remapping_offset + chunk.first * entry_bytes;
    to.bytes = chunk.count * entry_bytes;
  } else if (chunk.kind == ChunkKind::kIdIndex) {
    to.shard_offset = part.layout.remapping_offset + chunk.first;
    to.bytes = chunk.count;
  } else {
    constexpr int64_t kBytes = sizeof(float);
    to.shard_offset = part.layout.position_weights_offset;
    for (int64_t f = 0; f < chunk.first; ++f)
      to.shard_offset += config.position_weight_count(f) * kBytes;
    to.bytes = chunk.count * kBytes;
  }
  return to;
}

class Scatter {
 public:
  Scatter(Communicator& communicator, int source, std::span<const TableReader> readers,
          const ResidentWeights& weights, const ResidentWeights::LoadOptions& options)
      : communicator_(communicator),
        round_(std::in_place, communicator, "load"),
        source_(source),
        readers_(readers),
        tables_(weights.tables()),
        executor_(options.executor),
        progress_(options.progress, count_rows(weights)),
        message_bytes_(communicator.world_size()) {}

  void run() {
    for (size_t t = 0; t < tables_.size(); ++t) {
      if (tables_[t].shares_rows) continue;
      const TableConfig& config = *tables_[t].table.config;
      add_all(t, ChunkKind::kRows, config.rows(),
              ceil_div(kChunkFloatBytes, config.embedding_dim * int64_t{sizeof(float)}));
      if (tables_[t].has_remapping) {
        add_all(t, ChunkKind::kRemapping, config.num_embeddings, TableReader::kRemappingChunk);
      }
      if (config.id_map) add_id_index(t);
      for (int64_t f = 0; f < std::ssize(config.max_feature_lengths); ++f) {
        add({t, ChunkKind::kPositionWeights, f, config.position_weight_count(f)});
      }
    }
    send_step();
    round_->exchange_headers(HeaderPayload{}, failure_);
  }

 private:
  static int64_t count_rows(const ResidentWeights& weights) {
    int64_t rows = 0;
    for (const ResidentTable& table : weights.tables()) {
      if (!table.shares_rows) rows += table.table.config->rows();
    }
    return rows;
  }

  void add_all(size_t table, ChunkKind kind, int64_t total, int64_t each) {
    for (int64_t first = 0; first < total; first += each) {
      add({table, kind, first, std::min(each, total - first)});
    }
  }

  // Building it may take longer than the timeout.
  void add_id_index(size_t table) {
    send_step();
    Tensor index;
    round_.reset();
    together(communicator_, "load", [&](const GiveUpCheck& /*check*/) {
      if (communicator_.rank() == source_) index = build_id_index(readers_[table]);
    });
    round_.emplace(communicator_, "load");
    const int64_t bytes = id_index_bytes(*tables_[table].table.config);
    for (int64_t first = 0; first < bytes; first += kChunkFloatBytes) {
      add({table,
           ChunkKind::kIdIndex,
           first,
           std::min(kChunkFloatBytes, bytes - first),
           {},
           index});
    }
  }

  void add(Chunk chunk) {
    const ResidentTable& table = tables_[chunk.table];
    for (const ResidentShard& part : table.shards) {
      ShardPart to = part_of(chunk, *table.table.config, part);
      if (to.bytes == 0) continue;
      to.message_offset = message_bytes_[part.shard.rank];
      if (!is_in_place(part)) message_bytes_[part.shard.rank] += to.bytes;
      step_bytes_ += to.bytes;
      chunk.parts.push_back(to);
    }
    if (!chunk.parts.empty()) step_.push_back(std::move(chunk));
    if (step_bytes_ >= kStepBytes || step_.size() == kStepChunks) send_step();
  }

  // Whether the source packs the shard's bytes straight into it.
  bool is_in_place(const ResidentShard& part) const {
    return part.shard.rank == source_ && part.device.type == DeviceType::kCpu;
  }

  std::byte* place_of(const ShardPart& to) const {
    const int rank = to.shard->shard.rank;
    return is_in_place(*to.shard) ? to.shard->memory + to.shard_offset
                                  : messages_[rank].data() + to.message_offset;
  }

  void pack(const Chunk& chunk) const {
    const TableReader& reader = readers_[chunk.table];
    if (chunk.kind == ChunkKind::kRows) {
      const Tensor rows = reader.read_rows(chunk.first, chunk.count);
      for (const ShardPart& to : chunk.parts) {
        const Shard& shard = to.shard->shard;
        std::memset(place_of(to), 0, to.bytes);  // Padding travels too.
        copy_columns({reader.table().config->type(), shard.column_offset, 0, shard.columns},
                     rows.view.slice_rows(to.first - chunk.first, to.count),
                     MutableTensorView::matrix(place_of(to), ScalarType::kUInt8, to.count,
                                               to.shard->layout.row_stride_bytes));
      }
      return;
    }
    const auto to_all = [&](const void* data) {
      for (const ShardPart& to : chunk.parts) std::memcpy(place_of(to), data, to.bytes);
    };
    if (chunk.kind == ChunkKind::kRemapping) {
      to_all(reader.read_remapping(chunk.first, chunk.count).view.data);
    } else if (chunk.kind == ChunkKind::kIdIndex) {
      to_all(chunk.id_index.view.at(chunk.first));
    } else {
      to_all(reader.read_position_weights(chunk.first).data());
    }
  }

  void send_step() {
    const int rank = communicator_.rank();
    const size_t ranks = message_bytes_.size();
    const bool is_source = rank == source_;
    round_->exchange_headers(
        HeaderPayload{}, error_of([&] {
          if (failure_) std::rethrow_exception(failure_);
          messages_.lay_out(ranks, [&](size_t r) {
            return is_source || r == static_cast<size_t>(rank) ? message_bytes_[r] : 0;
          });
          if (!is_source) return;
          executor_.parallel_for(std::ssize(step_), [&](int64_t i) { pack(step_[i]); });
        }));
    std::vector<Bytes> send(ranks);
    std::vector<MutableBytes> receive(ranks);
    for (size_t r = 0; r < ranks && is_source; ++r) send[r] = messages_[r];
    receive[source_] = messages_[rank];
    if (is_source) send[rank] = receive[rank] = {};
    round_->exchange("weights", send, receive);

    failure_ = error_of([&] { unpack(); });
    step_.clear();
    step_bytes_ = 0;
    std::ranges::fill(message_bytes_, 0);
  }

  void unpack() {
    const int rank = communicator_.rank();
    for (const Chunk& chunk : step_) {
      for (const ShardPart& to : chunk.parts) {
        if (is_in_place(*to.shard) || to.shard->shard.rank != rank) continue;
        const MutableTensorView target =
            chunk.kind == ChunkKind::kRows
                ? to.shard->rows(to.first, to.count)
                : to.shard->vector_at(to.shard_offset, ScalarType::kUInt8, to.bytes);
        TensorView arrived = target;
        arrived.data = place_of(to);
        arrived.device = {};
        cuda::copy_anywhere(arrived, target);
      }
      if (chunk.kind == ChunkKind::kRows) progress_.add(chunk.count);
    }
  }

  Communicator& communicator_;
  std::optional<Round> round_;
  const int source_;
  const std::span<const TableReader> readers_;
  const std::vector<ResidentTable>& tables_;
  Executor& executor_;
  ProgressCounter progress_;

  std::vector<Chunk> step_;
  int64_t step_bytes_ = 0;
  std::vector<int64_t> message_bytes_;  // By rank.
  RankBuffers messages_;
  std::exception_ptr failure_;  // After the last exchange. The next header reports it.
};

}  // namespace

void scatter_weights(Communicator& communicator, int source, std::span<const TableReader> readers,
                     ResidentWeights& weights, const ResidentWeights::LoadOptions& options) {
  Scatter(communicator, source, readers, weights, options).run();
}

}  // namespace shardwright
