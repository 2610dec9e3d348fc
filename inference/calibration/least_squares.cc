#include "shardwright/inference/calibration/least_squares.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardwright {
namespace {

constexpr double kSmallError = 0.02;
constexpr int kReweightings = 20;
constexpr int kSweeps = 2000;

double error_of(const Equation& equation, const std::vector<double>& x) {
  return std::inner_product(x.begin(), x.end(), equation.terms.begin(), -equation.target);
}

// Coordinate descent on the normal equations, from the present x.
void minimize_squares(const std::vector<Equation>& equations, const std::vector<double>& weights,
                      std::vector<double>& x) {
  std::vector<Equation> normal(x.size(), {std::vector<double>(x.size())});
  for (size_t e = 0; e < equations.size(); ++e) {
    const auto& [terms, target] = equations[e];
    for (size_t i = 0; i < x.size(); ++i) {
      normal[i].target += weights[e] * terms[i] * target;
      for (size_t j = 0; j < x.size(); ++j) normal[i].terms[j] += weights[e] * terms[i] * terms[j];
    }
  }
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (size_t i = 0; i < x.size(); ++i) {
      const double curvature = normal[i].terms[i];
      if (curvature > 0) x[i] = std::max(x[i] - error_of(normal[i], x) / curvature, 0.0);
    }
  }
}

}  // namespace

// Iteratively reweighted least squares.
RobustFit fit_non_negative(const std::vector<Equation>& equations) {
  RobustFit fit{std::vector<double>(equations.front().terms.size())};
  std::vector<double> weights(equations.size(), 1);
  for (int pass = 0; pass < kReweightings; ++pass) {
    minimize_squares(equations, weights, fit.x);
    fit.mean_error = 0;
    for (size_t e = 0; e < equations.size(); ++e) {
      const double error = std::abs(error_of(equations[e], fit.x));
      weights[e] = 1 / std::max(error, kSmallError);
      fit.mean_error += error / static_cast<double>(equations.size());
    }
  }
  return fit;
}

}  // namespace shardwright
