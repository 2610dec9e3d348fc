#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>

#include <fmt/format.h>

#include "shardwright/planner/report/page.h"
#include "shardwright/server/capacity/capacity_report.h"

namespace shardwright::server {
namespace {

constexpr int kPoints = 200;
// The plot's place within a picture of 400 by 280.
constexpr double kLeft = 52;
constexpr double kRight = 384;
constexpr double kTop = 12;
constexpr double kBottom = 236;

struct Point {
  double x = 0;
  double y = 0;
};

// Both axes start at 0.
struct Chart {
  std::string title;
  std::string x_label;
  std::string y_label;
  Point marked;
  Point most;
  std::function<std::optional<double>(double)> y_at;  // Unset where there is no value.
  bool counts_machines = false;
};

// 1, 2 or 5 times a power of ten, for at most 6 ticks.
double tick_step(double most) {
  const double power = std::pow(10, std::floor(std::log10(most / 6)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= most / 6) return factor * power;
  }
  return 10 * power;
}

std::string draw(const Chart& chart) {
  const auto x_of = [&](double x) { return std::lerp(kLeft, kRight, x / chart.most.x); };
  const auto y_of = [&](double y) { return std::lerp(kBottom, kTop, y / chart.most.y); };
  std::string svg;
  const double y_step = std::max(tick_step(chart.most.y), chart.counts_machines ? 1.0 : 0.0);
  for (int tick = 0; tick * y_step <= chart.most.y; ++tick) {
    svg += fmt::format(
        R"(<path class="grid" d="M{0} {2:.1f}H{1}"/><text x="{3}" y="{2:.1f}" dy="4" text-anchor="end">{4:g}</text>)",
        kLeft, kRight, y_of(tick * y_step), kLeft - 6, tick * y_step);
  }
  const double x_step = tick_step(chart.most.x);
  for (int tick = 0; tick * x_step <= chart.most.x; ++tick) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:g}</text>)",
                       x_of(tick * x_step), kBottom + 16, tick * x_step);
  }
  std::string points;
  for (int i = 1; i <= kPoints; ++i) {
    const double x = chart.most.x * i / kPoints;
    if (const std::optional<double> y = chart.y_at(x); y && *y <= chart.most.y)
      points += fmt::format("{:.1f},{:.1f} ", x_of(x), y_of(*y));
  }
  return fmt::format(
      R"svg(<figure><figcaption>{0}</figcaption><svg viewBox="0 0 400 280" role="img" aria-label="{0}">{1}<polyline points="{2}"/><circle cx="{3:.1f}" cy="{4:.1f}" r="5"/><text x="{5}" y="274" text-anchor="middle">{6}</text><text transform="translate(12 124) rotate(-90)" text-anchor="middle">{7}</text></svg></figure>)svg"
      "\n",
      escape_html(chart.title), svg, points, x_of(chart.marked.x), y_of(chart.marked.y),
      (kLeft + kRight) / 2, chart.x_label, chart.y_label);
}

std::vector<Chart> list_charts(const Capacity& capacity) {
  const CapacityQuestion& asked = capacity.question;
  const auto machines_with = [&](double CapacityQuestion::* field) {
    return [&, field](double value) -> std::optional<double> {
      CapacityQuestion question = asked;
      question.*field = value;
      const std::optional<Sizing> sizing = size_fleet(capacity.layouts, question);
      return sizing ? std::optional(static_cast<double>(sizing->machines())) : std::nullopt;
    };
  };
  const auto machines = static_cast<double>(capacity.sizing.machines());
  const auto by_load = machines_with(&CapacityQuestion::qps);
  const double most_load = 3 * capacity.most_qps();
  const auto live = static_cast<double>(capacity.live_replicas());
  return {{fmt::format("Machines by load, for a p99 of {:g} ms", asked.p99_ms),
           "Queries a second",
           "Machines",
           {asked.qps, machines},
           {most_load, 1.1 * by_load(most_load).value_or(machines)},
           by_load,
           true},
          {fmt::format("Machines by p99, at {:g} queries a second", asked.qps),
           "p99 (ms)",
           "Machines",
           {asked.p99_ms, machines},
           {3 * asked.p99_ms, 3 * machines},
           machines_with(&CapacityQuestion::p99_ms),
           true},
          {"This fleet's p99 by load, without its spare replicas",
           "Queries a second",
           "p99 (ms)",
           {asked.qps, capacity.p99_ms()},
           {1.25 * capacity.most_qps(), 1.5 * asked.p99_ms},
           [&, live](double qps) { return capacity.sizing.replica.p99_ms(qps / live); }}};
}

}  // namespace

std::string capacity_html(const Capacity& capacity) {
  std::string facts;
  for (const auto& [label, sentence] : list_facts(capacity)) facts += html_fact(label, sentence);
  for (const std::string& warning : capacity.warnings) facts += html_fact("Warning", warning);
  std::string charts;
  for (const Chart& chart : list_charts(capacity)) charts += draw(chart);
  return html_page(
      "Capacity", fmt::format("<dl>\n{}</dl>\n<section class=\"charts\">\n{}</section>\n<p "
                              "class=\"legend\">The dot is the question that was asked. The curves "
                              "use only the world sizes that were tried for it.</p>\n",
                              facts, charts));
}

}  // namespace shardwright::server
