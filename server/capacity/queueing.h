// From the work of one query to a fleet's 99th percentile under a load.
//
// A replica is one machine for each rank. With several ranks, each machine also runs a front end.
// Queries arrive at random, and are spread at random. A machine is then a queue with a server for
// each core, whose waits follow Erlang's C formula with Allen and Cunneen's factor for the spread
// of the service times.

#pragma once

namespace shardwright::server {

// CPU time, on one thread.
struct QueryWork {
  int ranks = 1;           // That hold shards. With one, there are no shard servers.
  double protocol_ms = 0;  // In the server that the client calls, with its calls to shard servers.
  double dense_ms = 0;
  double lookup_ms = 0;  // This and the next are those of the busiest rank.
  double shard_call_ms = 0;
  double network_ms = 0;  // Waiting, not work.
  bool is_on_gpu = false;

  double front_end_ms() const { return protocol_ms + dense_ms; }
  double shard_ms() const { return lookup_ms + shard_call_ms; }
};

struct Replica {
  QueryWork work;
  int cores = 1;    // Of each machine.
  int threads = 1;  // That share a query's lookups.

  // The load is that of this replica alone, in queries a second.

  double utilization(double qps) const;     // Of the busiest machine.
  double front_end_share() const;           // Of that machine's work.
  double p99_ms(double qps) const;          // Infinite if the queues grow without end.
  double most_qps(double target_ms) const;  // 0 if even an idle replica is too slow.
};

}  // namespace shardwright::server
