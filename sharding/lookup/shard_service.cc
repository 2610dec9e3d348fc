#include "shardwright/sharding/lookup/shard_service.h"

#include <vector>

namespace shardwright {

TensorView ShardService::Job::id_vector() const {
  return TensorView::vector(arrays + routing.ids_at(bags), routing.id_type, ids);
}

TensorView ShardService::Job::weight_vector() const {
  return TensorView::vector(arrays + routing.weights_at(bags, ids), ScalarType::kFloat32,
                            routing.has_weights ? ids : 0);
}

MutableTensorView ShardService::Job::response_matrix() const {
  return MutableTensorView::matrix(response, routing.response_type,
                                   routing.response_rows(bags, ids), routing.columns);
}

void ShardService::serve(std::span<const ShardRequest> requests) const {
  const auto now = std::chrono::steady_clock::now();
  std::vector<Job> jobs;
  for (const ShardRequest& request : requests) {
    if (request.version != version_) {
      fail(ErrorKind::kUnavailable, "rank {} asked for weights that rank {} does not serve",
           request.sender, rank_);
    }
    if (now > request.deadline) {
      fail(ErrorKind::kUnavailable, "the request from rank {} reached rank {} after its deadline",
           request.sender, rank_);
    }
    add_jobs(request, jobs);
  }
  if (jobs.empty()) return;
  check_offsets(jobs);
  look_up(jobs);
}

bool ShardService::is_held(const ShardKey& key) const {
  if (!within(key.table, std::ssize(map_.tables) - 1)) return false;
  const TableShards& table = map_.tables[key.table];
  return within(key.feature, std::ssize(table.table.config->feature_names) - 1) &&
         within(key.set, std::ssize(table.sets) - 1) && table.sets[key.set].rank == rank_;
}

void ShardService::add_jobs(const ShardRequest& request, std::vector<Job>& jobs) const {
  const auto require = [&](bool condition) { require_well_formed(condition, request.sender); };
  const int64_t array_bytes = std::ssize(request.arrays);
  const int64_t response_bytes = std::ssize(request.response);
  const int64_t skew = skew_of(request.response);
  int64_t arrays_at = 0;
  int64_t response_end = 0;
  for (const ShardLookup& lookup : request.lookups) {
    const ScalarType type = lookup.key.response_type;
    const bool wants_stored_rows = type == ScalarType::kUInt8 && map_.device == DeviceType::kCpu;
    require(is_held(lookup.key) && (is_output_type(type) || wants_stored_rows));
    const ShardRouting routing = map_.routing(lookup.key);
    const int64_t bags = routing.is_sequence() ? 0 : lookup.bags;
    require(within(bags, array_bytes) && within(lookup.ids, array_bytes));
    const int64_t response_at =
        response_end == 0 ? 0 : round_up(skew + response_end, kResponseAlignment) - skew;
    const int64_t arrays_end = arrays_at + routing.request_bytes(bags, lookup.ids);
    response_end = saturating_add(
        response_at,
        saturating_mul(routing.response_rows(bags, lookup.ids), routing.response_row_bytes()));
    require(arrays_end <= array_bytes && response_end > response_at &&
            response_end <= response_bytes &&
            (skew + response_at) % element_bytes(routing.response_type) == 0);
    jobs.push_back({{lookup.key, bags, lookup.ids},
                    &request,
                    routing,
                    request.arrays.data() + arrays_at,
                    request.response.data() + response_at,
                    map_.tables[lookup.key.table].sets[lookup.key.set].counts_misses});
    arrays_at = arrays_end;
  }
  require(arrays_at == array_bytes && response_end == response_bytes);
}

}  // namespace shardwright
