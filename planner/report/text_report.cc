#include "shardwright/planner/report/text_report.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include <fmt/format.h>

#include "shardwright/planner/report/phrases.h"

namespace shardwright {
namespace {

constexpr size_t kLineWidth = 100;
constexpr size_t kLabelWidth = 12;
constexpr int kBarWidth = 24;
constexpr size_t kMostRanksShown = 64;
constexpr size_t kMostTablesShown = 10;
constexpr size_t kMostMovesShown = 40;

// Solid up to `value`, dotted up to `limit`, and blank up to `scale`.
std::string bar(double value, double limit, double scale) {
  const auto cells = [&](double amount) {
    return scale > 0 ? std::lround(kBarWidth * amount / scale) : 0;
  };
  std::string text;
  for (int i = 0; i < kBarWidth; ++i) text += i < cells(value) ? "█" : i < cells(limit) ? "·" : " ";
  return text;
}

// Up to `most` indices below `count`, those with the largest keys first.
template <typename Key>
std::vector<size_t> largest(size_t count, size_t most, const Key& key) {
  std::vector<size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), key);
  order.resize(std::min(count, most));
  return order;
}

std::string omitted(size_t count, size_t shown, std::string_view noun) {
  if (shown >= count) return "";
  return fmt::format("and {}; --html and --json list all\n",
                     counted(static_cast<int64_t>(count - shown), fmt::format("more {}", noun)));
}

std::vector<size_t> ranks_to_show(const PlanBreakdown& plan) {
  std::vector<size_t> shown = largest(plan.ranks.size(), kMostRanksShown,
                                      [&](size_t r) { return plan.ranks[r].time_ms(); });
  std::ranges::sort(shown);
  return shown;
}

std::string rank_table(const PlanBreakdown& plan) {
  const double most_ms = plan.most_time_ms();
  const auto most_bytes = static_cast<double>(plan.most_bytes());
  const size_t slowest = plan.ranks_share_threads ? plan.ranks.size() : plan.slowest_rank();
  std::string text = fmt::format("{:>5} {:>7}  {:>9} {:{}}  {:>11}\n", "rank", "shards", "time", "",
                                 kBarWidth, "memory");
  const std::vector<size_t> shown = ranks_to_show(plan);
  for (const size_t r : shown) {
    const RankBreakdown& rank = plan.ranks[r];
    const auto bytes = static_cast<double>(rank.bytes);
    const bool limited = rank.capacity_bytes != kUnlimited;
    const double capacity = limited ? static_cast<double>(rank.capacity_bytes) : most_bytes;
    text += fmt::format("{:>5} {:>7}  {:>9} {}  {:>11} {}{}{}\n", r, rank.shards.size(),
                        format_time(rank.time_ms()), bar(rank.time_ms(), most_ms, most_ms),
                        format_bytes(rank.bytes), bar(bytes, capacity, most_bytes),
                        limited ? fmt::format(" {:>4}", format_share(bytes, capacity)) : "",
                        r == slowest ? "  slowest" : "");
  }
  return text + omitted(plan.ranks.size(), shown.size(), "rank");
}

std::string table_list(const PlanBreakdown& plan) {
  std::string text = fmt::format("{:>9} {:>11}  slowest tables\n", "time", "memory");
  const std::vector<size_t> shown = largest(plan.tables.size(), kMostTablesShown,
                                            [&](size_t t) { return plan.tables[t].time_ms; });
  for (const size_t t : shown) {
    const TableBreakdown& table = plan.tables[t];
    text +=
        fmt::format("{:>9} {:>11}  {}: {}\n", format_time(table.time_ms), format_bytes(table.bytes),
                    in_quotes(table.name), describe_placement(table.placement));
  }
  return text + omitted(plan.tables.size(), shown.size(), "table");
}

std::string cache_list(const PlanBreakdown& plan) {
  const auto misses = [&](size_t t) {
    const TableBreakdown& table = plan.tables[t];
    return table.placement.spills() ? table.cached_ids * (1 - table.hit_rate) : -1;
  };
  const auto count = static_cast<size_t>(
      std::ranges::count_if(plan.tables, &TablePlacement::spills, &TableBreakdown::placement));
  if (count == 0) return "";
  std::string text = fmt::format("\n{:>9} {:>11} {:>11} {:>8}  tables that spill\n", "hit rate",
                                 "cache", "spilled", "misses");
  for (const size_t t : largest(plan.tables.size(), std::min(count, kMostTablesShown), misses)) {
    const TableBreakdown& table = plan.tables[t];
    text += fmt::format("{:>8.1f}% {:>11} {:>11} {:>8.0f}  {}\n", 100 * table.hit_rate,
                        format_bytes(table.cache_bytes), format_bytes(table.spilled_bytes),
                        misses(t), in_quotes(table.name));
  }
  return text + omitted(count, kMostTablesShown, "table");
}

}  // namespace

std::string paragraph(std::string_view label, std::string_view text) {
  constexpr size_t kRoom = kLineWidth - kLabelWidth;
  std::string lines;
  while (!text.empty()) {
    size_t end = text.size() <= kRoom ? text.size() : text.rfind(' ', kRoom);
    if (end == std::string_view::npos) end = std::min(text.find(' '), text.size());
    lines += fmt::format("{:{}}{}\n", lines.empty() ? label : "", kLabelWidth, text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return lines;
}

std::string summarize_plan(const PlanBreakdown& plan) {
  return paragraph("Plan", describe_contents(plan)) + paragraph("Score", describe_score(plan)) +
         paragraph("Predicted", describe_prediction(plan)) +
         paragraph("Memory", describe_memory(plan)) + paragraph("Spill", describe_spill(plan));
}

std::string describe_certificate(const PlanResult& result) {
  const PlanEstimate& estimate = *result.plan->estimate;
  const double gap = certified_gap(estimate);
  const std::string verdict =
      gap == 0 ? "the plan is optimal"
               : fmt::format("the plan is within {:.2f}% of the best", std::ceil(gap * 1e4) / 100);
  return paragraph(
      "Gap", fmt::format("The lower bound is {}, so {} among these options: {}.",
                         format_time(estimate.lower_bound_ms), verdict, result.options_covered));
}

std::string describe_trade_off(const PlanResult& result) {
  if (const std::optional<Movement>& moved = result.movement) {
    const auto bytes = static_cast<double>(moved->bytes);
    return paragraph(
        "Moved",
        fmt::format("{} ({} of the bytes) in {}. That loses {:.2f}% to a fresh plan's score of {}.",
                    format_bytes(moved->bytes),
                    format_share(bytes, bytes + static_cast<double>(moved->kept_bytes)),
                    counted(moved->tables, "table"), 100 * score_lost(result),
                    format_time(moved->fresh_score_ms)));
  }
  if (score_lost(result) < 5e-5) return "";
  return paragraph("Tolerance",
                   fmt::format("The plan is smaller or more even than the best that was found, and "
                               "scores {:.2f}% more. A tolerance of 0 gives that one, at {}.",
                               100 * score_lost(result), format_time(result.best_score_ms)));
}

std::string describe_ranks_worth_using(std::optional<int> ranks, int world_size) {
  if (!ranks || world_size == 1) return "";
  return paragraph("Ranks", *ranks == world_size
                                ? fmt::format("All {} ranks are worth using.", world_size)
                                : fmt::format("{} of the {} ranks {} worth using; more gain little "
                                              "or nothing.",
                                              *ranks, world_size, *ranks == 1 ? "is" : "are"));
}

std::string explain_plan(const PlanBreakdown& plan) {
  return fmt::format("{}{}\n{}\n{}", summarize_plan(plan),
                     paragraph("Bottleneck", describe_bottleneck(plan)), rank_table(plan),
                     table_list(plan) + cache_list(plan));
}

std::string summarize_diff(const PlanBreakdown& after, const PlanDiff& diff) {
  const double change = diff.score_before_ms > 0 ? after.score_ms / diff.score_before_ms - 1 : 0;
  return fmt::format("The score goes from {} to {} ({:+.1f}%); {} of {} moved, with {} to load.",
                     format_time(diff.score_before_ms), format_time(after.score_ms), 100 * change,
                     diff.moves.size(), counted(std::ssize(after.tables), "table"),
                     format_bytes(diff.loaded_bytes));
}

std::string explain_diff(const PlanBreakdown& after, const PlanDiff& diff) {
  std::string text = paragraph("Change", summarize_diff(after, diff));
  if (diff.moves.empty()) return text;

  text += fmt::format("\n{:>5}  {:^22}  {:>16}\n", "rank", "time", "memory");
  const size_t ranks = std::max(after.ranks.size(), diff.ranks_before.size());
  for (size_t r = 0; r < std::min(ranks, kMostRanksShown); ++r) {
    const RankEstimate was = r < diff.ranks_before.size() ? diff.ranks_before[r] : RankEstimate{};
    const RankEstimate now = r < after.ranks.size()
                                 ? RankEstimate{after.ranks[r].time_ms(), after.ranks[r].bytes}
                                 : RankEstimate{};
    text += fmt::format("{:>5}  {:>9} -> {:<9}  {:>11} -> {}\n", r, format_time(was.time_ms),
                        format_time(now.time_ms), format_bytes(was.bytes), format_bytes(now.bytes));
  }
  text += omitted(ranks, kMostRanksShown, "rank");

  text += fmt::format("\n{:>11}  moved tables\n", "to load");
  for (size_t m = 0; m < std::min(diff.moves.size(), kMostMovesShown); ++m) {
    const TableMove& move = diff.moves[m];
    const TableBreakdown& table = after.tables[move.table];
    text += fmt::format("{:>11}  {}: {} -> {}\n", format_bytes(move.loaded_bytes),
                        in_quotes(table.name), describe_placement(move.before),
                        describe_placement(table.placement));
  }
  return text + omitted(diff.moves.size(), kMostMovesShown, "table");
}

}  // namespace shardwright
