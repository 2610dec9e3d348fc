// The ellipsoid method, for maximizing a concave function of a few weights that sum to 1. Unlike a
// gradient method it does not stall at kinks, of which a bill for cheapest options is made.

#pragma once

#include <span>
#include <vector>

namespace shardwright::planning {

// A region that always holds the best weights.
class Ellipsoid {
 public:
  // For `count` weights, at least 2.
  explicit Ellipsoid(int count);

  // The weights to try next. None is negative.
  std::vector<double> centre() const;

  // The function is at most weights . slopes everywhere, and equals it at the centre. Drops the
  // weights that therefore cannot reach `floor`. Returns the most that any weights could reach.
  double cut(std::span<const double> slopes, double floor);

 private:
  // Keeps the x with direction . (x - centre) >= depth. Returns the greatest value that the left
  // side had; if that is at most `depth`, nothing changes.
  double keep(std::span<const double> direction, double depth);
  bool return_to_simplex();

  // The first weight is implied by the others, which are the coordinates.
  std::vector<double> centre_;
  std::vector<std::vector<double>> shape_;
};

}  // namespace shardwright::planning
