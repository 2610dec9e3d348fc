#include "shardwright/server/fleet/routing.h"

#include <gtest/gtest.h>

namespace shardwright::server {
namespace {

// State 21 is version 2 with one update. A negative one is retired.
using Replicas = std::vector<std::vector<int>>;

// The front end prefers version 2 to version 1. It returns 0 if nothing can be served.
int choose(const std::vector<Replicas>& held, std::optional<uint64_t> current,
           bool is_impatient = false) {
  std::vector<RankStates> ranks;
  for (const Replicas& replicas : held) {
    RankStates& rank = ranks.emplace_back();
    for (const std::vector<int>& states : replicas) {
      ReplicaStates& replica = rank.emplace_back();
      for (const int state : states) {
        const auto name = static_cast<uint64_t>(std::abs(state));
        replica.push_back({std::abs(state) / 10, name / 10, name, std::abs(state) % 10, state < 0});
      }
    }
  }
  const std::vector<RoutedVersion> versions = {{2, {&ranks[0], &ranks[1]}},
                                               {1, {&ranks[0], &ranks[1]}}};
  const std::optional<Route> route = choose_route(versions, current, is_impatient);
  return route ? static_cast<int>(route->state.state) : 0;
}

TEST(Routing, TakesTheBestStateThatEveryRankHas) {
  EXPECT_EQ(choose({{{10, 11, 20, 21}}, {{10, 11, 20}}}, {}), 20);
  EXPECT_EQ(choose({{{10, 11, 12, 20}}, {{10}, {11}}}, {}), 11);
  EXPECT_EQ(choose({{{20}}, {{10}}}, 10), 0);
  EXPECT_EQ(choose({{{10}}, {}}, 10), 0);
  EXPECT_EQ(choose({{{30}}, {{30}}}, {}), 0);
}

TEST(Routing, MovesOnlyWhenThatLosesNoReplica) {
  EXPECT_EQ(choose({{{10, 20}, {10}}, {{10, 20}}}, 10), 10);
  EXPECT_EQ(choose({{{10, 20}, {10}}, {{10, 20}}}, 10, true), 20);
  EXPECT_EQ(choose({{{10, 20}, {10, 20}}, {{10, 20}}}, 10), 20);
  EXPECT_EQ(choose({{{10, 11, 12}, {10, 11}}, {{10, 11, 12}}}, 10), 11);
}

TEST(Routing, ALaggingReplicaDoesNotTakeTheFleetBackUnlessItIsTheLast) {
  EXPECT_EQ(choose({{{10, 11, 12}, {10}}, {{10, 11, 12}}}, 11), 12);
  EXPECT_EQ(choose({{{10}}, {{10, 11, 12}}}, 12), 10);
}

TEST(Routing, LeavesAnUpdateThatWasRemoved) {
  EXPECT_EQ(choose({{{10, 11, -10, -11, -12}}, {{10, 11, 12}}}, 12), 11);
}

}  // namespace
}  // namespace shardwright::server
