#include "shardwright/sharding/types/stats.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// A bin is a duration's five leading bits, and how far they are shifted.
constexpr int kLeadingBits = 5;
constexpr size_t kBinsPerDoubling = 1 << (kLeadingBits - 1);

double middle_ns(size_t bin) {
  const size_t shift = std::max<size_t>(bin / kBinsPerDoubling, 1) - 1;
  const auto leading = static_cast<double>(bin - shift * kBinsPerDoubling);
  return shift == 0 ? leading : std::ldexp(leading + 0.5, static_cast<int>(shift));
}

void subtract(const LatencyHistogram& part, LatencyHistogram& whole) {
  std::ranges::transform(whole.counts, part.counts, whole.counts.begin(), std::minus());
}

}  // namespace

size_t LatencyHistogram::bin_of(int64_t nanoseconds) {
  const auto value = static_cast<uint64_t>(std::max<int64_t>(nanoseconds, 0));
  const int shift = std::max(static_cast<int>(std::bit_width(value)) - kLeadingBits, 0);
  return std::min(shift * kBinsPerDoubling + (value >> shift), kBins - 1);
}

double LatencyHistogram::percentile_ms(double percent) const {
  if (std::isnan(percent) || percent < 0 || percent > 100) {
    refuse("the percentile is {}, but must be from 0 to 100", percent);
  }
  const int64_t total = std::accumulate(counts.begin(), counts.end(), int64_t{0});
  const double wanted = std::max(static_cast<double>(total) * percent / 100, 1.0);
  int64_t seen = 0;
  for (size_t bin = 0; bin < kBins; ++bin) {
    seen += counts[bin];
    if (static_cast<double>(seen) >= wanted) return middle_ns(bin) / 1e6;
  }
  return 0;
}

std::optional<double> TableStats::hit_rate() const {
  if (cache_hits + cache_misses == 0) return std::nullopt;
  return static_cast<double>(cache_hits) / static_cast<double>(cache_hits + cache_misses);
}

ServingStats ServingStats::since(const ServingStats& earlier) const {
  if (!std::ranges::equal(tables, earlier.tables, {}, &TableStats::name, &TableStats::name) ||
      earlier.requests > requests || earlier.version > version) {
    refuse("since() needs earlier stats of the same model");
  }
  ServingStats recent = *this;
  recent.requests -= earlier.requests;
  recent.failed_requests -= earlier.failed_requests;
  recent.uncounted_requests -= earlier.uncounted_requests;
  recent.updates -= earlier.updates;
  recent.reloads -= earlier.reloads;
  subtract(earlier.latency, recent.latency);
  subtract(earlier.pauses, recent.pauses);
  for (size_t t = 0; t < tables.size(); ++t) {
    recent.tables[t].requests -= earlier.tables[t].requests;
    recent.tables[t].ids -= earlier.tables[t].ids;
    recent.tables[t].missed_ids -= earlier.tables[t].missed_ids;
    recent.tables[t].cache_hits -= earlier.tables[t].cache_hits;
    recent.tables[t].cache_misses -= earlier.tables[t].cache_misses;
    recent.tables[t].skipped_ids -= earlier.tables[t].skipped_ids;
  }
  return recent;
}

}  // namespace shardwright
