// Finds the constants under which the planner's cost model best predicts the probes' times. The
// model itself says what each constant contributes to a probe, so no formula is repeated here.

#pragma once

#include <span>

#include "shardwright/core/cost_constants.h"
#include "shardwright/inference/calibration/probes.h"

namespace shardwright {

struct Measurement {
  Probe probe;
  double ms = 0;  // Of one call. Above 0.
};

// From lookup_probes(), timed with ids of this Zipf exponent. States no constant of messages.
CostConstants fit_lookup_costs(std::span<const Measurement> measurements, double zipf_exponent);

// From message_probes(). Adds to `lookup_costs` those constants that the probes depend on: between
// ranks of one host, for example, none of `inter_host`.
CostConstants fit_message_costs(std::span<const Measurement> measurements,
                                const CostConstants& lookup_costs);

// The median of |predicted / measured - 1|. There must be a measurement.
double median_error(std::span<const Measurement> measurements, const CostConstants& costs);

}  // namespace shardwright
