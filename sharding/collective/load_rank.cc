#include "shardwright/sharding/collective/load_rank.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <string>

#include "shardwright/comm/round.h"
#include "shardwright/comm/together.h"
#include "shardwright/core/digest.h"
#include "shardwright/core/error.h"
#include "shardwright/quant/cuda/gpu.h"
#include "shardwright/quant/table_chunks.h"
#include "shardwright/sharding/collective/fingerprint.h"
#include "shardwright/sharding/collective/scatter_weights.h"
#include "shardwright/sharding/lookup/message.h"
#include "shardwright/sharding/store/gpu_ranks.h"
#include "shardwright/sharding/store/reload_room.h"

namespace shardwright {
namespace {

std::vector<int64_t> count_quotas(const Model& model, const Topology& topology,
                                  const Placement& placement, int64_t least_bytes) {
  const int callers = topology.serving == Serving::kPerRank ? topology.world_size : 1;
  constexpr int64_t kPaddingBytes = kResponseAlignment + 8 + 8;  // Of one lookup, at most.
  std::vector<int64_t> quotas(topology.world_size);
  const std::vector<TableRef> tables = list_tables(model);
  for (size_t t = 0; t < tables.size(); ++t) {
    const TableConfig& table = *tables[t].config;
    const auto& [type, shards] = placement[t];
    const auto count = static_cast<int>(shards.size());
    // A rank that has a replica does not call another.
    const bool is_replicated = type == ShardingType::kReplicated;
    if (is_replicated && count == topology.world_size) continue;
    const int own_callers =
        is_replicated ? std::min(callers, topology.world_size - count) : callers;
    for (const Shard& shard : shards) {
      const int64_t bytes =
          shard_buffer_bytes(table, type, shard, topology, model.batch_size, count);
      quotas[shard.rank] =
          saturating_add(quotas[shard.rank],
                         bytes / own_callers + std::ssize(table.feature_names) * kPaddingBytes);
    }
  }
  for (int64_t& quota : quotas) quota = std::max(quota, least_bytes / callers);
  return quotas;
}

uint64_t digest_options(const RuntimeOptions& options, const Version& loaded) {
  const GroupOptions& group = options.group;
  Digest digest;
  digest.add(options.files.mmap);
  digest.add(loaded.topology.serving).add(loaded.topology.compute_device);
  digest.add(group.source_rank.value_or(-1)).add(group.wire_dtype.value_or(ScalarType::kFloat32));
  for (const int64_t quota : loaded.quotas) digest.add(quota);
  return digest.value();
}

// What each entry of a fingerprint covers. An earlier difference would explain the later ones.
constexpr std::array kFingerprintParts = {
    "models", "plans",
    "options (serving, device, source rank, wire type, mmap, or batch and buffer sizes)",
    "weights"};
constexpr size_t kWeightsPart = 3;
using Fingerprint = std::array<uint64_t, std::tuple_size_v<HeaderPayload>>;

// Returns the version's digest.
uint64_t agree(Round& round, const Fingerprint& own, std::optional<int> source_rank) {
  const std::vector<HeaderPayload> payloads =
      round.exchange_headers(std::bit_cast<HeaderPayload>(own));
  Digest version;
  for (size_t part = 0; part < kFingerprintParts.size(); ++part) {
    const bool from_source = part == kWeightsPart && source_rank;
    for (size_t rank = 1; rank < payloads.size() && !from_source; ++rank) {
      if (payloads[rank][part] == payloads[0][part]) continue;
      refuse("ranks 0 and {} were given different {}; every rank needs the same", rank,
             kFingerprintParts[part]);
    }
    version.add(payloads[from_source ? *source_rank : 0][part]);
  }
  return version.value();
}

// The same for processes that draw on the same memory: one host, and not separate containers.
std::string memory_pool_name() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  std::error_code unknown;
  return host.data() + std::filesystem::read_symlink("/proc/self/ns/pid", unknown).string();
}

// Ranks that each fit a host might not together, and would find out by being killed.
void require_room_for_neighbours(Round& round, std::span<const int64_t> rank_bytes) {
  const std::string own = memory_pool_name();
  const std::vector<std::string> pools = round.gather_text(own);
  int64_t bytes = 0;
  for (size_t rank = 0; rank < pools.size(); ++rank) {
    if (pools[rank] == own) bytes = saturating_add(bytes, rank_bytes[rank]);
  }
  round.exchange_headers(HeaderPayload{}, error_of([&] { require_host_memory(bytes); }));
}

std::vector<bool> share_remappings(Round& round, std::span<const TableReader> readers, int source,
                                   int rank) {
  std::string marks;
  for (const TableReader& reader : rank == source ? readers : readers.first(0)) {
    marks += static_cast<char>(reader.has_remapping());
  }
  marks = round.gather_text(marks)[source];
  return {marks.begin(), marks.end()};
}

}  // namespace

Version load_rank(LoadInputs inputs, const RuntimeOptions& options) {
  Model& model = inputs.model;
  const WeightSource& source = inputs.source;
  const GroupOptions& group = options.group;
  Communicator& communicator = *group.communicator;
  communicator.connect_host();
  Version loaded;
  const Placement& placement = loaded.placement;
  std::vector<TableReader> readers;
  Fingerprint fingerprint = {};
  std::optional<int> gpu;
  StoreOptions stores{{}, options.files};
  std::vector<int64_t> host_bytes;
  together(communicator, "load", [&](const GiveUpCheck& /*check*/) {
    inputs.topology = topology_for_group(std::move(inputs.topology), group);
    loaded = place_version(inputs);
    stores.withheld_shares = loaded.withheld_shares;
    check_group_options(group);
    if (group.source_rank && reads_files(loaded.topology, placement, options.files)) {
      refuse(
          "a source rank cannot go with {}, under which every rank reads the checkpoint as it "
          "serves",
          options.files.mmap ? "mmap" : "shards that spill to disk");
    }
    gpu = named_gpu(options.gpu, communicator.rank(), communicator.world_size());
    const bool has_no_gpu =
        loaded.topology.compute_device == DeviceType::kCuda && cuda::gpu_count() == 0;
    if (has_no_gpu) cuda::open_gpu(0);  // Throws, saying why.
    if (group.reads_weights()) readers = open_tables(model, source);
    state_data_types(model);
    host_bytes = host_bytes_to_load(model, loaded.topology, placement, stores);
    loaded.quotas = count_quotas(model, loaded.topology, placement, group.least_buffer_bytes);
    fingerprint = {digest_model(model), digest_plan(placement, loaded.topology),
                   digest_options(options, loaded), digest_weights(source, readers)};
  });

  const bool on_gpus = loaded.topology.compute_device == DeviceType::kCuda;
  std::vector<bool> has_remapping;
  {
    Round round(communicator, "load");
    loaded.id.load_digest = agree(round, fingerprint, group.source_rank);
    require_room_for_neighbours(round, host_bytes);
    has_remapping =
        share_remappings(round, readers, group.source_rank.value_or(0), communicator.rank());
  }

  if (on_gpus && inputs.serving != nullptr) {
    stores.gpu.indices = {inputs.serving->weights->gpus()->at(communicator.rank()).gpu.id().index};
  } else if (on_gpus) {
    stores.gpu.indices = {communicator.connect_gpu(gpu).index};
  }

  std::shared_ptr<ResidentWeights> weights;
  together(communicator, "load", [&](const GiveUpCheck& check) {
    weights = std::make_shared<ResidentWeights>(model, loaded.topology, placement, has_remapping,
                                                communicator.rank(), stores);
    if (group.source_rank) {
      if (group.reads_weights()) require_tied_weights_equal(model, readers, *options.executor);
      return;
    }
    weights->fill(readers, {*options.executor, [&](int64_t done, int64_t total) {
                              check();
                              if (options.load_progress) options.load_progress(done, total);
                            }});
  });
  if (group.source_rank) {
    scatter_weights(communicator, *group.source_rank, readers, *weights,
                    {*options.executor, options.load_progress});
  }
  loaded.weights = std::move(weights);
  if (inputs.serving != nullptr) grow_caches_after(*inputs.serving, loaded);
  return loaded;
}

}  // namespace shardwright
