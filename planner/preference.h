// What decides between solutions whose scores are all good enough: a price on each shard.

#pragma once

#include "shardwright/planner/problem.h"

namespace shardwright::planning {

class Preference {
 public:
  virtual ~Preference() = default;

  // In bytes, or their equivalent. The piece is not empty, and takes `bytes` of its rank. That of a
  // spread has size 1.
  virtual double price(int item, Cut cut, Piece piece, double bytes) const = 0;

  // An assignment of the item that costs nothing, or null.
  virtual const Assignment* ideal(int /*item*/) const { return nullptr; }
};

double price_of(const Preference& preference, const Problem& problem, int item,
                const Assignment& assignment);
double price_of(const Preference& preference, const Problem& problem, const Solution& solution);

// What an item takes on average, if it lies whole.
double mean_item_bytes(const Problem& problem);

// For the fewest bytes and shards.
class Frugality final : public Preference {
 public:
  // A second shard of every table counts as much as 5% more bytes.
  explicit Frugality(const Problem& problem) : shard_bytes_(0.05 * mean_item_bytes(problem)) {}

  double price(int /*item*/, Cut /*cut*/, Piece /*piece*/, double bytes) const override {
    return bytes + shard_bytes_;
  }

 private:
  double shard_bytes_;
};

}  // namespace shardwright::planning
