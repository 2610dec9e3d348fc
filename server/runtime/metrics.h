// What /metrics reports. Requests are counted as they pass. All else is read when somebody asks.

#pragma once

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <array>
#include <string>
#include <string_view>

#include "shardwright/server/protocol/status.h"
#include "shardwright/server/runtime/options.h"

namespace shardwright::server {

enum class Stage { kDecode, kQueue, kLookup, kDense, kEncode, kTotal };
constexpr auto enum_names(Stage) {
  return std::array{"decode", "queue", "lookup", "dense", "encode", "total"};
}

enum class Protocol { kHttp, kGrpc, kShard };
constexpr auto enum_names(Protocol) { return std::array{"http", "grpc", "shard"}; }

// The values of one moment. Names get the prefix "shardwright_".
class Scrape {
 public:
  struct Metric {
    std::string_view name;  // That of a counter ends with "_total".
    std::string_view help;
  };

  template <typename Number>
  void add(const Metric& metric, Number value, const prometheus::Labels& labels = {}) {
    add_value(metric, static_cast<double>(value), labels);
  }

 private:
  friend class Metrics;

  void add_value(const Metric& metric, double value, const prometheus::Labels& labels);

  prometheus::Registry registry_;
};

// Any thread may call.
class Metrics {
 public:
  Metrics();

  void count_request(Protocol protocol, Code code);
  void observe(Stage stage, Clock::duration time);
  void count_execution(size_t requests);

  struct Total {
    uint64_t count = 0;
    uint64_t nanoseconds = 0;
  };
  Total total(Stage stage) const;
  uint64_t requests(Code code) const;
  uint64_t executions() const;

  // Prometheus's text format.
  std::string format(const Scrape& scrape) const;

 private:
  prometheus::Registry registry_;
  std::array<std::array<prometheus::Counter*, enum_names(Code{}).size()>,
             enum_names(Protocol{}).size()>
      requests_ = {};
  std::array<prometheus::Histogram*, enum_names(Stage{}).size()> stages_ = {};
  prometheus::Histogram* batches_ = nullptr;
};

}  // namespace shardwright::server
