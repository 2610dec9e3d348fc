#include "shardwright/server/model/model_version.h"

#include <algorithm>

#include "shardwright/core/digest.h"
#include "shardwright/core/find_table.h"
#include "shardwright/formats/batch_file.h"
#include "shardwright/formats/plan_json.h"
#include "shardwright/formats/update_file.h"
#include "shardwright/inference/rollout_plan.h"
#include "shardwright/server/model/table_metrics.h"
#include "shardwright/server/runtime/log.h"
#include "shardwright/sharding/remote/warm_up.h"

namespace shardwright::server {
namespace {

// The plan runs anyway, but its score and any `capacity` behind it do not hold.
void warn_of_other_device(const std::optional<ShardingPlan>& plan, const Topology& topology) {
  if (!plan || !plan->topology || plan->topology->compute_device == topology.compute_device) return;
  log_warning("plan_needs_other_device",
              {{"planned", plan->topology->compute_device}, {"device", topology.compute_device}});
}

}  // namespace

ModelVersion::ModelVersion(const VersionFiles& files, const ServerOptions& options,
                           const OpenTables& open, const ModelVersion* beside)
    : options_(options), number_(files.number) {
  if (!files.problem.empty()) refuse("{}", files.problem);
  std::optional<DenseModel> dense;
  if (files.package) {
    const PackageManifest manifest = read_package_manifest(*files.package);
    fixed_ties_ = manifest.fixed_ties;
    // A shard server runs no dense layers, but should pass over the same versions as a front end.
    for (const auto& [file, checksum] : manifest.checksums) manifest.read_checked(file);
    if (!options.rank) dense.emplace(*files.package);
  }
  auto [model, sharding, weights] = open(files);
  if (options.is_in_fleet() && weights->content_digest().empty()) {
    refuse(
        "{} has no checksums, by which a fleet tells versions apart; write it with `export` or "
        "`quantize`",
        printable(files.tables.native()));
  }
  if (files.plan) sharding.sharding_plan = read_plan(*files.plan);
  warn_of_other_device(sharding.sharding_plan, sharding.topology);
  if (options.is_in_fleet() && !sharding.sharding_plan && sharding.topology.world_size == 0 &&
      sharding.topology.memory_bytes.size() < 2) {
    refuse(
        "--rank and --shard need the same plan in every process: pass --plan, or put a plan.json "
        "in the version's folder");
  }
  const ShardingPlan plan = choose_rollout_plan(model, sharding);
  PlacedCheckpoint placed({model, sharding.topology, plan, *weights});
  digest_ = placed.digest = Digest().add(placed.digest).add(number_).value();
  const Topology& topology = placed.version.topology;
  footprints_ = rank_footprints(*placed.model, topology, placed.version.placement);
  for (int rank = 0; rank < topology.world_size; ++rank) {
    if (footprints_[rank].table_bytes > 0) ranks_.push_back(rank);
  }
  const std::optional<int> own_rank = check_ranks(topology);
  for (int rank = 0; rank < topology.world_size; ++rank) {
    if (options.is_in_fleet() && rank != own_rank) footprints_[rank] = {};
  }
  check_room(topology, beside);
  reads_files_ =
      shardwright::reads_files(topology, placed.version.placement, sharding.runtime.files);

  if (!options.rank)
    model_ = std::make_unique<ServedModel>(*placed.model, topology.output_dtype, std::move(dense));
  if (own_rank) {
    // Its host or its container is for this rank, whatever that rank's number.
    if (sharding.runtime.gpu.indices.empty()) sharding.runtime.gpu.indices = {0};
    shards_ = std::make_unique<RankShards>(placed, *own_rank, sharding.runtime);
    std::optional<RemoteTables> routes;
    warm_caches(files, [&](const Batch& batch) {
      if (!routes) routes.emplace(placed, OutputSpec{}, own_rank, sharding.runtime);
      warm_up_rank(*routes, batch, *own_rank, *shards_);
    });
  }
  if (options.is_front_end()) {
    for (const OutputSpec& spec : model_->lookups())
      remote_.emplace_back(placed, spec, own_rank, sharding.runtime);
  } else if (!options.rank) {
    tables_ = ShardedModel::load(model, sharding.topology, plan, *weights, sharding.runtime);
    for (const OutputSpec& spec : model_->lookups()) selections_.push_back(tables_->select(spec));
    warm_caches(files, [&](const Batch& batch) { tables_->forward(batch); });
    warm_up(nullptr, true);
  }
  if (topology.compute_device == DeviceType::kCpu && !sharding.runtime.files.mmap)
    has_room_for_another_ &= total().table_bytes <= host_device().available_bytes();
}

Footprint ModelVersion::total() const {
  Footprint sum;
  for (const Footprint& rank : footprints_) sum += rank;
  return sum;
}

std::optional<int> ModelVersion::check_ranks(const Topology& topology) const {
  if (options_.rank >= topology.world_size) {
    refuse("--rank names rank {}, but the plan has {}", *options_.rank,
           counted(topology.world_size, "rank"));
  }
  if (!options_.is_front_end()) return options_.rank;
  for (const auto& [rank, endpoints] : options_.shards) {
    if (std::ranges::count(ranks_, rank) > 0) continue;
    log_warning("rank_unused",
                {{"version", number_}, {"rank", rank}, {"reason", "the plan puts no shard on it"}});
  }
  std::optional<int> own;
  for (const int rank : ranks_) {
    if (options_.shards.contains(rank)) continue;
    if (rank != 0 || topology.serving != Serving::kFrontEnd) {
      refuse("the plan puts shards on rank {0}, but there is no --shard {0}=HOST:PORT{1}", rank,
             rank == 0 ? "; to hold them in the front end, pass --serving front_end" : "");
    }
    own = rank;
  }
  return own;
}

void ModelVersion::check_room(const Topology& topology, const ModelVersion* beside) {
  // All the ranks that this process holds are on one host.
  const int64_t spilled = total().host_bytes;
  const int64_t host_memory = topology.host_memory_bytes.value_or(kUnlimited);
  has_room_for_another_ &= saturating_mul(spilled, 2) <= host_memory;
  if (const int64_t both = spilled + (beside == nullptr ? 0 : beside->total().host_bytes);
      beside != nullptr && both > host_memory) {
    fail(ErrorKind::kUnavailable,
         "beside version {}, the rows that spill would need {}, but host_memory is {}; this "
         "roll-out needs a rolling restart",
         beside->number(), format_bytes(both), format_bytes(host_memory));
  }
  for (int rank = 0; rank < topology.world_size; ++rank) {
    const int64_t capacity = topology.capacity_bytes(rank);
    has_room_for_another_ &= rollout_bytes(footprints_[rank]) <= capacity;
    if (beside == nullptr || rank >= std::ssize(beside->footprints_)) continue;
    const int64_t both =
        saturating_add(beside->footprints_[rank].total_bytes(), footprints_[rank].table_bytes);
    if (both <= capacity) continue;
    fail(ErrorKind::kUnavailable,
         "beside version {}, rank {} would need {}, but has room for {}; this roll-out needs a "
         "rolling restart",
         beside->number(), rank, format_bytes(both), format_bytes(capacity));
  }
}

void ModelVersion::warm_caches(const VersionFiles& files,
                               const std::function<void(const Batch&)>& look_up) const {
  for (const auto* paths : {&options_.warmup_inputs, &files.warmup_inputs}) {
    for (const std::filesystem::path& path : *paths) {
      try {
        look_up(read_batch(path));
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::kInvalidInput) throw;
        log_warning("warmup_failed",
                    {{"version", number_}, {"file", path.native()}, {"reason", error.what()}});
      }
    }
  }
}

void ModelVersion::apply_update(const std::filesystem::path& path) {
  const UpdateFile file = read_update(path);
  const std::vector<TableRef> known =
      list_tables(tables_ ? tables_->model() : shards_->weights().model());
  std::vector<TableUpdate> tables;
  for (const auto& [name, ids, rows] : file.tables) {
    const TableRef table = known[find_table(known, name)];
    if (const auto tie = fixed_ties_.find(table.full_name()); tie != fixed_ties_.end()) {
      refuse("{} is tied to {}, which no update reaches; roll out a new version", table.label(),
             in_quotes(tie->second));
    }
    tables.push_back({name, ids.view, rows.view});
  }
  if (tables_) {
    tables_->apply_update(tables);
  } else {
    shards_->add_update(tables, file.digest);
  }
  ++updates_;
}

void ModelVersion::with_tables(ShardClient* client,
                               const std::function<void(const LookUp&)>& body) const {
  if (client != nullptr) {
    return body(
        [&](size_t lookup, const Batch& batch) { return remote_[lookup].forward(batch, *client); });
  }
  const Snapshot one_state = selections_.size() > 1 ? tables_->pin() : Snapshot();
  body([&](size_t lookup, const Batch& batch) {
    return to_host(selections_[lookup].forward(batch));
  });
}

int64_t ModelVersion::output_bytes(size_t lookup, const Batch& batch) const {
  const auto measure = [&](const auto& tables) {
    const OutputLayout& layout = tables.layout();
    const std::vector<int64_t> rows = tables.output_rows(batch);
    int64_t elements = 0;
    for (size_t m = 0; m < rows.size(); ++m)
      elements = saturating_add(elements, saturating_mul(rows[m], layout.matrices[m].columns));
    return saturating_mul(elements, element_bytes(layout.dtype));
  };
  return tables_ ? measure(selections_[lookup]) : measure(remote_[lookup]);
}

void ModelVersion::warm_up(ShardClient* client, bool is_as_packaged) {
  with_tables(client, [&](const LookUp& look_up) {
    model_->warm_up(look_up, is_as_packaged);
    if (options_.batching.samples == 0) return;
    if (const std::optional<std::string> why = model_->enable_batching(look_up)) {
      log_warning("batching_off", {{"version", number_}, {"reason", *why}});
    }
  });
}

void ModelVersion::report(Scrape& scrape) const {
  const std::string version = std::to_string(number_);
  scrape.add({"table_bytes", "Shards that this process holds of a version."}, total().table_bytes,
             {{"version", version}});
  if (!holds_rows()) return;
  ServingStats stats = tables_ ? tables_->stats() : ServingStats{};
  if (shards_) {
    shards_->weights().describe_reader(stats);
    for (const ResidentTable& table : shards_->weights().tables()) {
      if (table.first_held() != nullptr)
        table.add_to(stats.tables.emplace_back(TableStats{table.table.full_name()}));
    }
  }
  report_tables(stats, version, scrape);
}

}  // namespace shardwright::server
