#include "shardwright/sharding/collective/share_rows.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "shardwright/comm/round.h"
#include "shardwright/core/digest.h"

namespace shardwright {
namespace {

// The first payload, from one rank to another.
struct UpdateHeader {
  int64_t has_update = 0;
  uint64_t digest = 0;  // Of the whole update.
  int64_t table = 0;
  int64_t ids = 0;  // For the receiver.
  std::array<int64_t, 4> unused = {};
};

int64_t width_of(const ResidentTable& table) {
  return row_bytes(table.table.config->type(), table.table.config->embedding_dim);
}

// By rank. For a pruned table, every rank that holds a shard gets all the rows: the id map is
// there.
std::vector<RowUpdate> route(const ResidentWeights& weights, const RowUpdate& update,
                             size_t ranks) {
  const ResidentTable& table = weights.tables()[update.table];
  std::vector<std::vector<Block>> held(ranks);
  const std::vector<TableShards>& layouts = weights.map()->tables;
  for (const size_t written : tables_written(weights, update.table)) {
    for (const Shard& shard : layouts[written].shards) held[shard.rank].push_back(shard);
  }
  const int64_t width = width_of(table);
  std::vector<RowUpdate> parts(ranks, {update.table});
  for (size_t rank = 0; rank < ranks; ++rank) {
    for (int64_t i = 0; !held[rank].empty() && i < std::ssize(update.ids); ++i) {
      const int64_t id = update.ids[i];
      const auto has_row = [&](const Block& block) {
        return id >= block.row_offset && id < block.row_offset + block.rows;
      };
      if (layouts[update.table].ids.ids_are_rows() && std::ranges::none_of(held[rank], has_row))
        continue;
      parts[rank].ids.push_back(id);
      const auto row = update.rows.begin() + i * width;
      parts[rank].rows.insert(parts[rank].rows.end(), row, row + width);
    }
  }
  return parts;
}

template <typename T>
void exchange(Round& round, std::string_view step, std::vector<T> RowUpdate::* field,
              const std::vector<RowUpdate>& out, std::vector<RowUpdate>& in) {
  std::vector<Bytes> send(in.size());
  std::vector<MutableBytes> receive(in.size());
  for (size_t rank = 0; rank < in.size(); ++rank) {
    if (!out.empty()) send[rank] = std::as_bytes(std::span(out[rank].*field));
    receive[rank] = std::as_writable_bytes(std::span(in[rank].*field));
  }
  round.exchange(step, send, receive);
}

}  // namespace

ChangeReport share_rows(Communicator& communicator, const RowUpdate* own, std::exception_ptr error,
                        LiveWeights& live) {
  const LiveWeights::Clock::time_point paused = LiveWeights::Clock::now();
  const size_t ranks = communicator.world_size();
  const size_t me = communicator.rank();
  const std::shared_ptr<const ResidentWeights> weights = live.current()->weights;
  Round round(communicator, "update");

  std::vector<RowUpdate> out;
  std::vector<HeaderPayload> payloads(ranks);
  const auto make_headers = [&] {
    check_ids(*weights, *own);
    out = route(*weights, *own, ranks);
    const uint64_t digest =
        Digest().add(own->table).add(std::as_bytes(std::span(own->ids))).add(own->rows).value();
    for (size_t rank = 0; rank < ranks; ++rank) {
      payloads[rank] = std::bit_cast<HeaderPayload>(
          UpdateHeader{1, digest, static_cast<int64_t>(own->table), std::ssize(out[rank].ids)});
    }
  };
  if (own != nullptr && !error) error = error_of(make_headers);
  payloads = round.exchange_headers(payloads, error);

  // For each rank with an update, the first that has the same.
  std::vector<size_t> senders(ranks, ranks);
  std::vector<RowUpdate> in(ranks);
  const auto make_room = [&] {
    for (size_t rank = 0; rank < ranks; ++rank) {
      const auto header = std::bit_cast<UpdateHeader>(payloads[rank]);
      if (header.has_update == 0) continue;
      senders[rank] = std::ranges::find(payloads, payloads[rank]) - payloads.begin();
      if (senders[rank] != rank) continue;
      in[rank].table = header.table;
      in[rank].ids.resize(header.ids);
      in[rank].rows.resize(header.ids * width_of(weights->tables().at(header.table)));
    }
  };
  round.exchange_headers(HeaderPayload{}, error_of(make_room));
  if (senders[me] != me) out.clear();
  exchange(round, "ids", &RowUpdate::ids, out, in);
  exchange(round, "rows", &RowUpdate::rows, out, in);
  out.clear();

  std::vector<StagedRows> staged;
  const auto stage = [&] {
    size_t last_sender = ranks;
    for (size_t rank = 0; rank < ranks; ++rank) {
      payloads[rank] = {};
      if (senders[rank] == ranks) continue;
      // An update that has travelled once is written again, if another has come between.
      if (std::exchange(last_sender, senders[rank]) != senders[rank]) {
        staged.emplace_back(*weights, in[senders[rank]]);
      }
      payloads[rank] = {staged.back().pruned_ids()};
    }
  };
  error = error_of(stage);
  payloads = round.exchange_headers(payloads, error);

  ChangeReport report;
  or_abandon(round, "rows", [&] { report = live.write(staged, paused); });
  report.pruned_ids = std::ranges::max(payloads)[0];
  return report;
}

}  // namespace shardwright
