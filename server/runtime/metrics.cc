#include "shardwright/server/runtime/metrics.h"

#include <prometheus/gauge.h>
#include <prometheus/text_serializer.h>

namespace shardwright::server {
namespace {

template <typename Builder>
auto& declare(Builder builder, const Scrape::Metric& metric, prometheus::Registry& registry) {
  return builder.Name("shardwright_" + std::string(metric.name))
      .Help(std::string(metric.help))
      .Register(registry);
}

}  // namespace

void Scrape::add_value(const Metric& metric, double value, const prometheus::Labels& labels) {
  if (metric.name.ends_with("_total")) {
    declare(prometheus::BuildCounter(), metric, registry_).Add(labels).Increment(value);
  } else {
    declare(prometheus::BuildGauge(), metric, registry_).Add(labels).Increment(value);
  }
}

Metrics::Metrics() {
  auto& requests =
      declare(prometheus::BuildCounter(),
              {"requests_total", "Inference requests and shard lookups, by outcome."}, registry_);
  for (size_t p = 0; p < requests_.size(); ++p) {
    for (size_t c = 0; c < requests_[p].size(); ++c) {
      requests_[p][c] =
          &requests.Add({{"protocol", enum_names(Protocol{})[p]}, {"code", enum_names(Code{})[c]}});
    }
  }
  const prometheus::Histogram::BucketBoundaries seconds = {1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4,
                                                           1e-3, 2.5e-3, 5e-3, 0.01, 0.025,  0.05,
                                                           0.1,  0.25,   0.5,  1,    2.5,    10};
  auto& stages =
      declare(prometheus::BuildHistogram(),
              {"stage_duration_seconds", "Time in each stage of the requests that were answered."},
              registry_);
  for (size_t s = 0; s < stages_.size(); ++s)
    stages_[s] = &stages.Add({{"stage", enum_names(Stage{})[s]}}, seconds);
  batches_ =
      &declare(prometheus::BuildHistogram(),
               {"batch_requests", "Requests in each execution of the model."}, registry_)
           .Add({}, prometheus::Histogram::BucketBoundaries{1, 2, 4, 8, 16, 32, 64, 128, 256});
}

void Metrics::count_request(Protocol protocol, Code code) {
  requests_[static_cast<size_t>(protocol)][static_cast<size_t>(code)]->Increment();
}

void Metrics::observe(Stage stage, Clock::duration time) {
  stages_[static_cast<size_t>(stage)]->Observe(std::chrono::duration<double>(time).count());
}

void Metrics::count_execution(size_t requests) { batches_->Observe(static_cast<double>(requests)); }

Metrics::Total Metrics::total(Stage stage) const {
  const auto histogram = stages_[static_cast<size_t>(stage)]->Collect().histogram;
  return {histogram.sample_count, static_cast<uint64_t>(histogram.sample_sum * 1e9)};
}

uint64_t Metrics::requests(Code code) const {
  double count = 0;
  for (const auto& by_code : requests_) count += by_code[static_cast<size_t>(code)]->Value();
  return static_cast<uint64_t>(count);
}

uint64_t Metrics::executions() const { return batches_->Collect().histogram.sample_count; }

std::string Metrics::format(const Scrape& scrape) const {
  const prometheus::TextSerializer text;
  return text.Serialize(registry_.Collect()) + text.Serialize(scrape.registry_.Collect());
}

}  // namespace shardwright::server
