// The style sheet and the script of the HTML report. The page is whole without the script, which
// adds details on hover, sorting and filtering.

#pragma once

#include <string_view>

namespace shardwright {

// The four colours are from Okabe and Ito's palette, which colour-blind readers can tell apart.
inline constexpr std::string_view kPageStyle = R"css(
:root { color-scheme: light dark; --paper: #fff; --ink: #1c2024; --faint: #667; --rule: #e4e7eb; }
@media (prefers-color-scheme: dark) {
  :root { --paper: #16181c; --ink: #e6e8eb; --faint: #9aa; --rule: #2e3238; }
}
body { max-width: 1280px; margin: 24px auto; padding: 0 24px; background: var(--paper);
  color: var(--ink); font: 14px/1.45 system-ui, sans-serif; font-variant-numeric: tabular-nums; }
h1 { margin: 0 0 12px; font-size: 22px; }
dl { display: grid; grid-template-columns: max-content minmax(0, 1fr); gap: 2px 16px; margin: 0; }
dt, .legend, .heading, .rank span { color: var(--faint); }
dd { margin: 0; overflow-wrap: anywhere; }
.legend span { margin-right: 16px; white-space: nowrap; }
.key { display: inline-block; width: 10px; height: 10px; margin-right: 6px; }
.table_wise { background-color: #0072b2; }
.column_wise { background-color: #e69f00; }
.row_wise { background-color: #009e73; }
.data_parallel { background-color: #cc79a7; }
.messages { background-color: #a5acb5; }
.free { background-color: var(--rule); }
.many { background-image: repeating-linear-gradient(135deg, #fff7 0 2px, #0000 2px 5px); }
.rank { display: grid; grid-template-columns: 40px 1fr 84px 1fr 84px; gap: 8px; margin-bottom: 3px;
  line-height: 24px; white-space: nowrap; }
.dense .rank:not(.heading) { margin-bottom: 1px; font-size: 11px; line-height: 12px; }
.rank b { text-align: right; font-weight: normal; }
.new-host { margin-top: 6px; }
.slowest b, .slowest .bar + span:nth-child(3) { color: #d55e00; font-weight: bold; }
.bar { display: flex; }
.bar i { box-shadow: inset -1px 0 var(--paper); }
.focused .bar i[data-table]:not(.lit), .focused .many { opacity: 0.25; }
input { margin-top: 12px; padding: 4px 8px; font: inherit; }
table { width: 100%; border-collapse: collapse; }
th, td { padding: 3px 10px; border-bottom: 1px solid var(--rule); text-align: left; }
td:first-child { max-width: 360px; overflow-wrap: anywhere; }
.number, td[data-key] { text-align: right; white-space: nowrap; }
th { position: sticky; top: 0; background: var(--paper); cursor: pointer; white-space: nowrap; }
th[aria-sort=ascending]::after { content: " \25B4"; }
th[aria-sort=descending]::after { content: " \25BE"; }
tbody tr:hover { background: var(--rule); }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(320px, 1fr)); gap: 16px; }
figure { margin: 20px 0 0; }
svg text { fill: var(--faint); font-size: 12px; }
svg .grid { stroke: var(--rule); }
svg polyline { fill: none; stroke: #0072b2; stroke-width: 2; }
svg circle { fill: #d55e00; }
#tip { position: fixed; max-width: 440px; padding: 6px 10px; border-radius: 4px; background: var(--ink);
  color: var(--paper); white-space: pre-line; overflow-wrap: anywhere; pointer-events: none; }
)css";

inline constexpr std::string_view kPageScript = R"js(
"use strict";
const ranks = document.getElementById("ranks");
const tip = document.getElementById("tip");
const body = document.querySelector("tbody");

function highlight(table) {
  for (const shard of ranks.querySelectorAll(".lit")) shard.classList.remove("lit");
  const shards = table ? ranks.querySelectorAll(`[data-table="${Number(table)}"]`) : [];
  for (const shard of shards) shard.classList.add("lit");
  ranks.classList.toggle("focused", shards.length > 0);
}

document.addEventListener("mouseover", (event) => {
  highlight(event.target.closest("[data-table]")?.dataset.table);
  tip.textContent = event.target.dataset.tip ?? "";
  tip.hidden = !tip.textContent;
});

document.addEventListener("mousemove", (event) => {
  tip.style.left = Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24), 0) + "px";
  tip.style.top = Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8) + "px";
});

function sortBy(header) {
  const numeric = header.classList.contains("number");
  const previous = header.getAttribute("aria-sort");
  const descending = previous ? previous === "ascending" : numeric;
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const compare = numeric ? (a, b) => a - b : new Intl.Collator(undefined, {numeric: true}).compare;
  const keyed = Array.from(body.rows, (row) => {
    const cell = row.cells[header.cellIndex];
    return [numeric ? Number(cell.dataset.key) : cell.textContent, row];
  });
  keyed.sort(([a], [b]) => descending ? compare(b, a) : compare(a, b));
  body.replaceChildren();
  for (const [, row] of keyed) body.append(row);
}

for (const header of document.querySelectorAll("th")) {
  header.tabIndex = 0;
  header.addEventListener("click", () => sortBy(header));
  header.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(header));
}

document.getElementById("filter").addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase();
  for (const row of body.rows) row.hidden = !row.textContent.toLowerCase().includes(wanted);
});
)js";

}  // namespace shardwright
