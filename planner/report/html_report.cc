#include "shardwright/planner/report/html_report.h"

#include <algorithm>
#include <array>
#include <vector>

#include <fmt/format.h>

#include "shardwright/planner/report/page.h"
#include "shardwright/planner/report/page_assets.h"
#include "shardwright/planner/report/phrases.h"
#include "shardwright/planner/report/text_report.h"

namespace shardwright {
namespace {

// Shards under this share of a bar are drawn together, as one segment for each sharding type.
constexpr double kThinnestSegment = 0.004;

std::string segment(std::string_view css_class, double share, std::string_view tip,
                    std::string_view attributes = "") {
  return fmt::format(R"(<i class="{}" style="width:{:.3f}%" data-tip="{}"{}></i>)", css_class,
                     100 * share, escape_html(tip), attributes);
}

// Largest first. `share` gives a shard's part of the bar.
template <typename Share>
std::string shard_segments(const PlanBreakdown& plan, std::vector<ShardBreakdown> shards,
                           const Share& share) {
  struct Rest {
    int64_t count = 0;
    ShardBreakdown sum;
  };
  std::array<Rest, enum_names(ShardingType{}).size()> rests;
  std::ranges::stable_sort(shards, std::greater(), share);
  const auto amounts = [](const ShardBreakdown& shard) {
    return fmt::format("{}, {}", format_time(shard.time_ms), format_bytes(shard.bytes));
  };
  std::string html;
  for (const ShardBreakdown& shard : shards) {
    const TableBreakdown& table = plan.tables[shard.table];
    const ShardingType type = table.placement.sharding_type;
    if (share(shard) < kThinnestSegment) {
      Rest& rest = rests[static_cast<size_t>(type)];
      ++rest.count;
      rest.sum.time_ms += shard.time_ms;
      rest.sum.bytes = saturating_add(rest.sum.bytes, shard.bytes);
      continue;
    }
    html += segment(name_of(type), share(shard),
                    fmt::format("{}\n{}\n{} x {} {}, {}", describe_shard(plan, shard),
                                amounts(shard), table.rows, table.columns, table.data_type,
                                describe_placement(table.placement)),
                    fmt::format(R"( data-table="{}")", shard.table));
  }
  for (size_t type = 0; type < rests.size(); ++type) {
    if (rests[type].count == 0) continue;
    const std::string_view name = name_of(static_cast<ShardingType>(type));
    html += segment(
        fmt::format("{} many", name), share(rests[type].sum),
        fmt::format("{}\n{}", counted(rests[type].count, fmt::format("small {} shard", name)),
                    amounts(rests[type].sum)));
  }
  return html;
}

std::string rank_rows(const PlanBreakdown& plan) {
  const double most_ms = plan.most_time_ms() > 0 ? plan.most_time_ms() : 1;
  const auto most_bytes = static_cast<double>(plan.most_bytes());
  const int slowest = plan.ranks_share_threads ? -1 : plan.slowest_rank();
  std::string html;
  for (int r = 0; r < std::ssize(plan.ranks); ++r) {
    const RankBreakdown& rank = plan.ranks[r];
    std::string time = shard_segments(
        plan, rank.shards, [&](const ShardBreakdown& shard) { return shard.time_ms / most_ms; });
    if (rank.messages_ms > 0) {
      time.insert(0,
                  segment("messages", rank.messages_ms / most_ms,
                          "Messages, whatever the rank holds\n" + format_time(rank.messages_ms)));
    }
    std::string memory = shard_segments(plan, rank.shards, [&](const ShardBreakdown& shard) {
      return static_cast<double>(shard.bytes) / most_bytes;
    });
    if (const int64_t free = rank.capacity_bytes - rank.bytes;
        rank.capacity_bytes != kUnlimited && free > 0) {
      memory += segment(
          "free", static_cast<double>(free) / most_bytes,
          fmt::format("{} free of {}", format_bytes(free), format_bytes(rank.capacity_bytes)));
    }
    html += fmt::format(
        R"(<div class="rank{}{}"><b>{}</b><div class="bar">{}</div><span>{}</span><div class="bar">{}</div><span>{}</span></div>)"
        "\n",
        r == slowest ? " slowest" : "",
        r > 0 && r % plan.topology.local_world_size == 0 ? " new-host" : "", r, time,
        format_time(rank.time_ms()), memory, format_bytes(rank.bytes));
  }
  return html;
}

std::string table_rows(const PlanBreakdown& plan, const PlanDiff* diff) {
  std::vector<std::string> before(plan.tables.size());
  if (diff != nullptr) {
    for (const TableMove& move : diff->moves) before[move.table] = describe_placement(move.before);
  }
  const auto number = [](auto key, std::string_view text) {
    return fmt::format(R"(<td data-key="{}">{}</td>)", key, text);
  };
  std::string html;
  for (size_t t = 0; t < plan.tables.size(); ++t) {
    const TableBreakdown& table = plan.tables[t];
    html += fmt::format(
        R"(<tr data-table="{}"><td><bdi>{}</bdi></td>{}{}<td>{}</td>{}{}<td><i class="key {}"></i>{}</td>{}</tr>)"
        "\n",
        t, escape_html(printable(table.name)), number(table.rows, std::to_string(table.rows)),
        number(table.columns, std::to_string(table.columns)), table.data_type,
        number(table.time_ms, format_time(table.time_ms)),
        number(table.bytes, format_bytes(table.bytes)), table.placement.sharding_type,
        describe_placement(table.placement) + (table.placement.spills() ? ": " : "") +
            describe_cache(table),
        diff != nullptr ? fmt::format("<td>{}</td>", before[t]) : "");
  }
  return html;
}

std::string legend() {
  std::string html;
  for (const std::string_view name : enum_names(ShardingType{})) {
    html += fmt::format(R"(<span><i class="key {0}"></i>{0}</span>)", name);
  }
  return html +
         R"(<span><i class="key table_wise many"></i>many small shards</span>)"
         R"(<span><i class="key messages"></i>messages</span><span><i class="key free"></i>free</span>)";
}

}  // namespace

std::string render_html(const PlanBreakdown& plan, const PlanDiff* diff) {
  const std::string spill = describe_spill(plan);
  const std::string facts =
      html_fact("Plan", describe_contents(plan)) + html_fact("Score", describe_score(plan)) +
      (plan.predicted_ms > 0 ? html_fact("Predicted", describe_prediction(plan)) : "") +
      html_fact("Bottleneck", describe_bottleneck(plan)) +
      html_fact("Memory", describe_memory(plan)) +
      (spill.empty() ? "" : html_fact("Spill", spill)) +
      (diff != nullptr ? html_fact("Change", summarize_diff(plan, *diff)) : "");
  const std::string body =
      fmt::format(R"(<dl>
{facts}</dl>
<p class="legend">{legend}</p>
<section id="ranks" class="{density}">
<div class="rank heading"><b>Rank</b><div>Time</div><span></span><div>Memory</div><span></span></div>
{ranks}</section>
<p><input id="filter" type="search" placeholder="Filter tables" aria-label="Filter tables"></p>
<table>
<thead><tr><th>Table</th><th class="number">Rows</th><th class="number">Dim</th><th>Type</th><th class="number">Time</th><th class="number">Memory</th><th>Placement</th>{before}</tr></thead>
<tbody>
{tables}</tbody>
</table>
<div id="tip" hidden></div>
<script>{script}</script>
)",
                  fmt::arg("facts", facts), fmt::arg("legend", legend()),
                  fmt::arg("density", plan.ranks.size() > 16 ? "dense" : "roomy"),
                  fmt::arg("ranks", rank_rows(plan)),
                  fmt::arg("before", diff != nullptr ? "<th>Before</th>" : ""),
                  fmt::arg("tables", table_rows(plan, diff)), fmt::arg("script", kPageScript));
  return html_page("Sharding plan", body);
}

}  // namespace shardwright
