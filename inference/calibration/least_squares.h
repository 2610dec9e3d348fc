#pragma once

#include <vector>

namespace shardwright {

// Asks that the sum of terms[j] × x[j] be `target`.
struct Equation {
  std::vector<double> terms;
  double target = 0;
};

struct RobustFit {
  std::vector<double> x;
  double mean_error = 0;
};

// The x ≥ 0 with about the least sum of absolute errors, so that a few wild equations do little
// harm. Errors under 0.02 count as small: scale the equations to match. There must be at least one,
// and all equally long. An unknown that none mentions is 0.
RobustFit fit_non_negative(const std::vector<Equation>& equations);

}  // namespace shardwright
