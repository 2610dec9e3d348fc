#include "shardwright/server/capacity/queueing.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace shardwright::server {
namespace {

constexpr double kTail = 0.01;
// A query that need not queue still finds caches cold and threads asleep. These are estimates,
// which bench/server/capacity.py checks.
constexpr double kIdleTailFactor = 1.5;
constexpr double kWakingMs = 0.5;
constexpr double kServiceVariance = 0.25;  // Over the square of the mean.

// The chance that a job finds all servers busy.
double erlang_c(int servers, double utilization) {
  const double offered = servers * utilization;
  double blocked = 1;
  for (int n = 1; n <= servers; ++n) blocked = offered * blocked / (n + offered * blocked);
  return blocked / (1 - utilization * (1 - blocked));
}

// For each query of the replica. The one GPU of a machine counts as all of its cores.
double machine_ms(const Replica& replica) {
  const QueryWork& work = replica.work;
  return work.front_end_ms() / work.ranks + work.shard_call_ms +
         work.lookup_ms * (work.is_on_gpu ? replica.cores : 1);
}

}  // namespace

double Replica::utilization(double qps) const { return qps * machine_ms(*this) / 1000 / cores; }

double Replica::front_end_share() const {
  return work.ranks > 1 ? work.front_end_ms() / work.ranks / machine_ms(*this) : 0;
}

double Replica::p99_ms(double qps) const {
  const double busy = utilization(qps);
  if (busy >= 1) return std::numeric_limits<double>::infinity();
  const double queued = erlang_c(cores, busy);
  // Other threads help only while their cores are free.
  const double speed_up = 1 + (threads - 1) * (1 - busy) * (1 - busy);
  const double service_ms = work.front_end_ms() + work.shard_call_ms + work.lookup_ms / speed_up;

  // A wait is for the rest of a job, and long jobs are the likelier to be met.
  const double job_ms = work.ranks == 1
                            ? machine_ms(*this)
                            : std::lerp(work.shard_ms(), work.front_end_ms(), front_end_share());
  const double mean_wait_ms = (1 + kServiceVariance) / 2 * job_ms / (cores * (1 - busy));
  // The slowest of the ranks' queues, after the mean wait at the front end.
  const double waits =
      std::max(std::log(work.ranks * queued / kTail), 0.0) + (work.ranks > 1 ? queued : 0);
  const double hops = work.ranks > 1 ? 2 : 1;
  return kIdleTailFactor * service_ms + hops * kWakingMs + work.network_ms + waits * mean_wait_ms;
}

double Replica::most_qps(double target_ms) const {
  if (p99_ms(0) > target_ms) return 0;
  double low = 0;
  double high = 1 / std::max(utilization(1), 1e-12);
  for (int halvings = 0; halvings < 40; ++halvings) {
    const double qps = std::midpoint(low, high);
    (p99_ms(qps) <= target_ms ? low : high) = qps;
  }
  return low;
}

}  // namespace shardwright::server
