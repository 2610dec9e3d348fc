// The planner's claims against brute force, on seeded random problems.

#include <gtest/gtest.h>

#include "shardwright/planner/lower_bound.h"
#include "shardwright/planner/planner.h"
#include "shardwright/planner/solve.h"
#include "shardwright/tests/planner/brute_force.h"

namespace shardwright {
namespace {

using planning::kInfinity;

constexpr double kMostPlans = 1e5;
constexpr double kRounding = 1 + 1e-8;

struct Counts {
  int feasible = 0;
  int impossible = 0;
};

// Calls check(problem, optimum) for each seed that brute force can manage. The optimum is
// that with all ranks in use, as the solver has them.
template <typename Check>
Counts for_each_problem(int seeds, int64_t most_rows, const Check& check) {
  Counts counts;
  for (int seed = 0; seed < seeds && !testing::Test::HasFailure(); ++seed) {
    TestProblem problem = random_problem(seed, most_rows);
    problem.options.tolerance = 0;
    const std::optional<double> optimum = best_score_by_brute_force(problem, kMostPlans, false);
    if (!optimum) continue;
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    ++(*optimum < kInfinity ? counts.feasible : counts.impossible);
    check(problem, *optimum);
  }
  return counts;
}

planning::Problem lowered(const TestProblem& problem) {
  return planning::make_problem(problem.model, problem.topology, problem.options);
}

TEST(Certificate, TinyProblemsAreSolvedExactly) {
  const Counts counts = for_each_problem(4000, 8, [](const TestProblem& problem, double optimum) {
    if (optimum == kInfinity) {
      // plan_model() would go on to look for remedies.
      const planning::Outcome outcome = solve(lowered(problem), 1, planning::Goal::kBestPlan);
      EXPECT_FALSE(outcome.solution);
      EXPECT_EQ(outcome.lower_bound_ms, kInfinity);
      return;
    }
    const PlanResult result = plan_model(problem.model, problem.topology, problem.options);
    ASSERT_EQ(result.verdict, Verdict::kPlanned) << describe_no_plan(result);
    const PlanEstimate& estimate = *result.plan->estimate;
    optimum = *best_score_by_brute_force(problem, kMostPlans, true);
    EXPECT_NEAR(estimate.score_ms, optimum, optimum * (kRounding - 1));
    EXPECT_EQ(estimate.lower_bound_ms, estimate.score_ms);
  });
  EXPECT_GT(counts.feasible, 2000);
  EXPECT_GT(counts.impossible, 500);
}

// On problems this small the exhaustive search would hide a wrong relaxation, so it is run alone.
TEST(Certificate, TheRelaxationNeverExceedsTheOptimum) {
  int tight = 0;
  int refuted = 0;
  const auto check = [&](const TestProblem& test_problem, double optimum) {
    const planning::Problem problem = lowered(test_problem);
    planning::LowerBound bound(problem);
    planning::Budget budget(1e7);
    bound.establish(budget);
    bound.tighten(kInfinity, budget);
    if (optimum < kInfinity) bound.tighten(2 * optimum, budget);
    planning::Budget branching(2e5);
    if (optimum < kInfinity) bound.branch_on_spreads(2 * optimum, branching);
    EXPECT_LE(bound.ms(), optimum * kRounding);
    if (bound.ms() >= 0.98 * optimum) ++(optimum < kInfinity ? tight : refuted);
  };
  const Counts short_tables = for_each_problem(3000, 8, check);
  const Counts tall_tables = for_each_problem(1000, 40, check);
  // A bound of 0 would pass too, so most must be close.
  EXPECT_GT(tight, 0.7 * (short_tables.feasible + tall_tables.feasible));
  EXPECT_GT(refuted, 0.9 * (short_tables.impossible + tall_tables.impossible));
}

// The heights of these tables' row shards are bounded, not listed.
TEST(Certificate, HoldsForTallTables) {
  int exact = 0;
  const Counts counts = for_each_problem(1000, 40, [&](const TestProblem& problem, double optimum) {
    const planning::Outcome outcome = solve(lowered(problem), 1, planning::Goal::kBestPlan);
    EXPECT_LE(outcome.lower_bound_ms, optimum * kRounding);
    ASSERT_EQ(outcome.solution.has_value(), optimum < kInfinity);
    if (!outcome.solution) return;
    EXPECT_GE(outcome.solution->score_ms * kRounding, optimum);
    if (outcome.solution->score_ms <= optimum * kRounding) ++exact;
  });
  EXPECT_GT(counts.feasible, 400);
  EXPECT_GT(exact, 0.99 * counts.feasible);
}

TEST(Certificate, TooLittleEffortIsNeverCalledImpossible) {
  int not_found = 0;
  for_each_problem(2000, 8, [&](const TestProblem& problem, double optimum) {
    const planning::Outcome outcome = solve(lowered(problem), 1e-9, planning::Goal::kBestPlan);
    EXPECT_LE(outcome.lower_bound_ms, optimum * kRounding);
    if (!outcome.solution && optimum < kInfinity) ++not_found;
  });
  EXPECT_GT(not_found, 0);
}

}  // namespace
}  // namespace shardwright
