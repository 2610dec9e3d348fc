#include "shardwright/sharding/collective/share_rows.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "shardwright/comm/round.h"
#include "shardwright/core/digest.h"
#include "shardwright/sharding/lookup/message.h"

namespace shardwright {
namespace {

// A message has, for each table: its index and the number of ids, the ids, and their rows.
using Message = std::vector<std::byte>;

// The first payload, from one rank to another.
struct UpdateHeader {
  int64_t has_update = 0;
  uint64_t digest = 0;  // Of the whole update.
  int64_t bytes = 0;    // Of the message to the receiver.
  std::array<int64_t, 5> unused = {};
};

int64_t width_of(const ResidentTable& table) {
  return row_bytes(table.table.config->type(), table.table.config->embedding_dim);
}

void append(Message& message, std::span<const std::byte> bytes) {
  message.insert(message.end(), bytes.begin(), bytes.end());
}

// Adds to each rank's message. If the table has a remapping or an id map, every rank that holds a
// shard gets all the rows, because the map is there.
void route(const ResidentWeights& weights, const RowUpdate& update,
           std::vector<Message>& messages) {
  std::vector<std::vector<Block>> held(messages.size());
  const std::vector<TableShards>& layouts = weights.map()->tables;
  for (const size_t written : tables_written(weights, update.table)) {
    for (const Shard& shard : layouts[written].shards) held[shard.rank].push_back(shard);
  }
  const int64_t width = width_of(weights.tables()[update.table]);
  for (size_t rank = 0; rank < messages.size(); ++rank) {
    std::vector<int64_t> entries;
    for (int64_t i = 0; !held[rank].empty() && i < std::ssize(update.ids); ++i) {
      const auto has_row = [id = update.ids[i]](const Block& block) {
        return id >= block.row_offset && id < block.row_offset + block.rows;
      };
      if (!layouts[update.table].ids.ids_are_rows || std::ranges::any_of(held[rank], has_row)) {
        entries.push_back(i);
      }
    }
    const std::array<int64_t, 2> head = {static_cast<int64_t>(update.table), std::ssize(entries)};
    append(messages[rank], std::as_bytes(std::span(head)));
    for (const int64_t i : entries)
      append(messages[rank], std::as_bytes(std::span(update.ids).subspan(i, 1)));
    for (const int64_t i : entries)
      append(messages[rank], std::span(update.rows).subspan(i * width, width));
  }
}

// Returns the ids that have no row, in the tables whose first shard this rank holds.
int64_t stage(const ResidentWeights& weights, std::span<const std::byte> message, int sender,
              int rank, StagedRows& staged) {
  const auto take = [&](std::span<std::byte> to) {
    require_well_formed(to.size() <= message.size(), sender);
    std::ranges::copy(message.first(to.size()), to.begin());
    message = message.subspan(to.size());
  };
  int64_t pruned_ids = 0;
  while (!message.empty()) {
    std::array<int64_t, 2> head = {};
    take(std::as_writable_bytes(std::span(head)));
    const auto [table, ids] = head;
    require_well_formed(
        within(table, std::ssize(weights.tables()) - 1) && within(ids, std::ssize(message)),
        sender);
    RowUpdate update{static_cast<size_t>(table), std::vector<int64_t>(ids)};
    update.rows.resize(ids * width_of(weights.tables()[table]));
    take(std::as_writable_bytes(std::span(update.ids)));
    take(update.rows);
    const int64_t count = staged.add(update);
    if (weights.tables()[table].shards.front().shard.rank == rank) pruned_ids += count;
  }
  return pruned_ids;
}

}  // namespace

ChangeReport share_rows(Communicator& communicator, const std::vector<RowUpdate>* own,
                        std::exception_ptr error, LiveWeights& live) {
  const LiveWeights::Clock::time_point paused = LiveWeights::Clock::now();
  const size_t ranks = communicator.world_size();
  const size_t me = communicator.rank();
  const std::shared_ptr<const ResidentWeights> weights = live.current()->weights;
  Round round(communicator, "update");

  std::vector<Message> out(ranks);
  std::vector<HeaderPayload> payloads(ranks);
  const auto make_headers = [&] {
    Digest digest;
    for (const RowUpdate& update : *own) {
      check_ids(*weights, update);
      route(*weights, update, out);
      digest.add(update.table).add(std::as_bytes(std::span(update.ids))).add(update.rows);
    }
    for (size_t rank = 0; rank < ranks; ++rank) {
      payloads[rank] =
          std::bit_cast<HeaderPayload>(UpdateHeader{1, digest.value(), std::ssize(out[rank])});
    }
  };
  if (own != nullptr && !error) error = error_of(make_headers);
  payloads = round.exchange_headers(payloads, error);

  // For each rank with an update, the first that has the same.
  std::vector<size_t> senders(ranks, ranks);
  std::vector<Message> in(ranks);
  const auto make_room = [&] {
    for (size_t rank = 0; rank < ranks; ++rank) {
      const auto header = std::bit_cast<UpdateHeader>(payloads[rank]);
      if (header.has_update == 0) continue;
      senders[rank] = std::ranges::find(payloads, payloads[rank]) - payloads.begin();
      if (senders[rank] == rank) in[rank].resize(header.bytes);
    }
  };
  round.exchange_headers(HeaderPayload{}, error_of(make_room));
  if (senders[me] != me) out.assign(ranks, {});
  round.exchange("rows", std::vector<Bytes>(out.begin(), out.end()),
                 std::vector<MutableBytes>(in.begin(), in.end()));
  out.clear();

  StagedRows staged(*weights);
  const auto stage_all = [&] {
    size_t last_sender = ranks;
    int64_t pruned_ids = 0;
    for (size_t rank = 0; rank < ranks; ++rank) {
      payloads[rank] = {};
      if (senders[rank] == ranks) continue;
      // An update that has travelled once is written again, if another has come between.
      if (std::exchange(last_sender, senders[rank]) != senders[rank]) {
        pruned_ids = stage(*weights, in[last_sender], static_cast<int>(last_sender),
                           communicator.rank(), staged);
      }
      payloads[rank] = {pruned_ids};
    }
    staged.finish();
  };
  error = error_of(stage_all);
  payloads = round.exchange_headers(payloads, error);

  ChangeReport report;
  or_abandon(round, "rows", [&] { report = live.write(staged, paused); });
  for (const HeaderPayload& payload : payloads) report.pruned_ids += payload[0];
  return report;
}

}  // namespace shardwright
