#include "shardwright/planner/ellipsoid.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardwright::planning {
namespace {

double dot(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double sum(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

}  // namespace

// The smallest ellipsoid around the simplex.
Ellipsoid::Ellipsoid(int count)
    : centre_(count - 1, 1.0 / count),
      shape_(count - 1, std::vector<double>(count - 1, -(count - 1.0) / count / count)) {
  for (int i = 0; i < count - 1; ++i) shape_[i][i] += (count - 1.0) / count;
}

std::vector<double> Ellipsoid::centre() const {
  std::vector<double> weights(centre_.size() + 1, std::max(1 - sum(centre_), 0.0));
  for (size_t i = 0; i < centre_.size(); ++i) weights[i + 1] = std::max(centre_[i], 0.0);
  return weights;
}

double Ellipsoid::cut(std::span<const double> slopes, double floor) {
  std::vector<double> direction(slopes.begin() + 1, slopes.end());
  for (double& slope : direction) slope -= slopes[0];
  const double value = slopes[0] + dot(direction, centre_);
  const double ceiling = value + keep(direction, std::max(floor - value, 0.0));
  return return_to_simplex() ? ceiling : floor;
}

double Ellipsoid::keep(std::span<const double> direction, double depth) {
  std::vector<double> axis;
  axis.reserve(shape_.size());
  for (const std::vector<double>& row : shape_) axis.push_back(dot(row, direction));
  const double reach = std::sqrt(std::max(dot(axis, direction), 0.0));
  if (reach <= depth) return reach;

  const auto n = static_cast<double>(centre_.size());
  const double alpha = depth / reach;
  const double shift = (1 + n * alpha) / (n + 1);
  for (double& x : axis) x /= reach;
  for (size_t i = 0; i < centre_.size(); ++i) centre_[i] += shift * axis[i];
  if (centre_.size() == 1) {
    shape_[0][0] *= (1 - shift) * (1 - shift);
    return reach;
  }
  const double growth = n * n * (1 - alpha * alpha) / (n * n - 1);
  const double flattening = 2 * shift / (1 + alpha);
  for (size_t i = 0; i < centre_.size(); ++i) {
    for (size_t j = 0; j < centre_.size(); ++j) {
      shape_[i][j] = growth * (shape_[i][j] - flattening * axis[i] * axis[j]);
    }
  }
  return reach;
}

// False if nothing of the simplex is left.
bool Ellipsoid::return_to_simplex() {
  constexpr int kMostCuts = 200;
  for (int cuts = 0; cuts < kMostCuts; ++cuts) {
    const auto lowest = std::ranges::min_element(centre_);
    std::vector<double> direction(centre_.size());
    double depth = sum(centre_) - 1;
    if (depth > -*lowest) {
      std::ranges::fill(direction, -1.0);
    } else {
      direction[lowest - centre_.begin()] = 1;
      depth = -*lowest;
    }
    if (depth <= 0) return true;
    if (keep(direction, depth) <= depth) return false;
  }
  return false;
}

}  // namespace shardwright::planning
