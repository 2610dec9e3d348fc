// The plan that a new one should differ from as little as it can.

#pragma once

#include <vector>

#include "shardwright/planner/plan_result.h"
#include "shardwright/planner/preference.h"

namespace shardwright::planning {

// Its shards, by the index of today's table, with the sizes and ranks that they had. None for a new
// table. Throws if the plan is unsound in itself, or has none of the model's tables.
Placement match_previous(const Model& model, const ShardingPlan& previous);

// For moving the fewest bytes, and then the fewest shards. It refers to both arguments.
class Stability final : public Preference {
 public:
  Stability(const Problem& problem, const Placement& previous);

  // By item: as near to the previous plan as the problem allows. Some may not be placed.
  const std::vector<Assignment>& kept() const { return kept_; }

  double price(int item, Cut cut, Piece piece, double bytes) const override;
  const Assignment* ideal(int item) const override;

 private:
  // What a rank had of a table, in shares of today's rows and columns.
  struct Holding {
    int rank = 0;
    double rows = 0;
    double columns = 0;
  };

  const Problem& problem_;
  const double shard_bytes_;
  std::vector<std::vector<Holding>> holdings_;  // By item, and then by ascending rank.
  std::vector<Assignment> kept_;
};

// Reorders the shards of a cut table, and with that their offsets, so that ranks keep more of what
// they held.
void follow_previous(const TablePlacement& previous, TablePlacement& placed);

Movement measure_movement(const CostModel& costs, const Model& model, const Placement& previous,
                          const Placement& placement);

}  // namespace shardwright::planning
