#include <algorithm>

#include <gtest/gtest.h>

#include "shardwright/core/plan_check.h"
#include "shardwright/planner/cost_model.h"
#include "shardwright/planner/report/html_report.h"
#include "shardwright/planner/report/text_report.h"
#include "shardwright/tests/planner/mentions_all.h"
#include "shardwright/tests/planner/problems.h"

namespace shardwright {
namespace {

using enum ShardingType;

PlanBreakdown examine(const Model& model, const Topology& topology,
                      std::vector<TableSharding> tables) {
  return break_down(model, topology, place_plan(model, topology, {std::move(tables)}),
                    CostModelKind::kInference);
}

Model two_tables(const std::string& hot_name = "hot") {
  TableConfig hot = sized_table(hot_name, 8);
  hot.pooling_factors = {500};
  return model_of({sized_table("cold", 64), hot});
}

int64_t count(std::string_view text, std::string_view word) {
  int64_t found = 0;
  for (size_t at = text.find(word); at != std::string_view::npos; at = text.find(word, at + 1))
    ++found;
  return found;
}

TEST(Report, TheBreakdownAddsUpToTheEstimate) {
  const Model model = two_tables();
  const Topology topology = gpu_ranks(3);
  const Placement placement = place_plan(
      model, topology, {{{"ebc", "cold", kRowWise, {2, 0}}, {"ebc", "hot", kReplicated}}});
  const PlanBreakdown plan = break_down(model, topology, placement, CostModelKind::kInference);
  const PlanEstimate estimate = estimate_placement(
      *make_cost_model(CostModelKind::kInference, topology, model), model, 3, placement);
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_DOUBLE_EQ(plan.ranks[rank].time_ms(), estimate.ranks[rank].time_ms);
    EXPECT_EQ(plan.ranks[rank].bytes, estimate.ranks[rank].bytes);
  }
  EXPECT_EQ(plan.tables[1].bytes, 24 * kMegabyte);
}

TEST(Report, NamesTheBottleneckAndWhy) {
  const std::vector<TableSharding> tables = {{.table = "cold", .ranks = {0}},
                                             {.table = "hot", .ranks = {1}}};
  EXPECT_TRUE(mentions_all(explain_plan(examine(two_tables(), gpu_ranks(2), tables)),
                           {"Rank 1 is the slowest", "'hot' (whole)", "cutting", "unlimited",
                            "████████████████████████"}));
  EXPECT_TRUE(mentions_all(
      explain_plan(examine(two_tables(), cpu_ranks(2, 128), tables)),
      {"share one pool of threads", "Rank 0 is the fullest", "████████████············  50%"}));
}

TEST(Report, CountsOnlyTheBytesThatMustMove) {
  const Model model = two_tables();
  const PlanBreakdown before = examine(
      model, cpu_ranks(2), {{.table = "cold", .ranks = {0}}, {"ebc", "hot", kReplicated, {0, 1}}});
  const PlanBreakdown after =
      examine(model, cpu_ranks(4),
              {{"ebc", "cold", kRowWise, {3, 0, 1, 2}}, {"ebc", "hot", kReplicated, {1, 0}}});
  const PlanDiff diff = diff_plans(before, after);
  ASSERT_EQ(diff.moves.size(), 1);
  EXPECT_EQ(diff.loaded_bytes, 48 * kMegabyte);
  EXPECT_TRUE(mentions_all(
      explain_diff(after, diff),
      {"1 of 2 tables moved", "'cold': table_wise on rank 0 -> row_wise", "ranks 3, 0-2"}));
  EXPECT_TRUE(mentions_all(render_html(after, &diff),
                           {"<th>Before</th>", "<td>table_wise on rank 0</td>"}));
  EXPECT_TRUE(diff_plans(after, after).moves.empty());
}

TEST(Report, NamesStayText) {
  const std::string name = "</script><img src=x onerror=alert(1)>\"'&\x1b[2J{0}";
  const PlanBreakdown plan =
      examine(two_tables(name), gpu_ranks(2),
              {{.table = "cold", .ranks = {0}}, {.table = name, .ranks = {1}}});
  const std::string page = render_html(plan);
  EXPECT_EQ(count(page, "</script>"), 1);
  EXPECT_EQ(count(page, "<img"), 0);
  EXPECT_EQ(count(page, "alert(1)&#62;&#34;&#39;&#38;"), count(page, "alert(1)"));
  EXPECT_GE(count(page, "alert(1)"), 3);
  EXPECT_EQ(count(page + explain_plan(plan), "\x1b"), 0);
}

TEST(Report, StaysSmallForThousandsOfTables) {
  std::vector<TableConfig> tables;
  std::vector<TableSharding> entries;
  for (int t = 0; t < 2000; ++t) {
    tables.push_back(sized_table(std::to_string(t), 1));
    entries.push_back({"ebc", tables.back().name, kReplicated});
  }
  const PlanBreakdown plan = examine(model_of(tables), gpu_ranks(100), entries);
  const std::string page = render_html(plan);
  EXPECT_LT(page.size(), 1'000'000);
  EXPECT_EQ(count(page, "<tr data-table"), 2000);
  EXPECT_EQ(count(page, "2000 small data_parallel shards"), 200);
  EXPECT_EQ(count(page, "://"), 0);
  const std::string text = explain_plan(plan);
  EXPECT_LT(std::ranges::count(text, '\n'), 100);
  EXPECT_TRUE(mentions_all(text, {"36 more ranks", "1990 more tables"}));
}

}  // namespace
}  // namespace shardwright
