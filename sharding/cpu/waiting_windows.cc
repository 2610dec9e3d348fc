#include "shardwright/sharding/cpu/waiting_windows.h"

namespace shardwright {
namespace {

// A round ends at either, so a batch of any size takes bounded memory. The disk idles for a moment
// then, which is little beside the thousands of reads that came before.
constexpr int64_t kMostFetchedBytes = int64_t{4} << 20;
constexpr size_t kMostWindows = 32;

}  // namespace

WaitingWindows::Window::Window(const WindowView& view, RowFetch::Ticket awaited)
    : ticket(awaited),
      runs(view.runs.begin(), view.runs.end()),
      rows(view.rows.begin(), view.rows.end()),
      bags(view.bags.begin(), view.bags.end()) {
  for (BagRun& run : runs) {
    run.rows = rows.data();
    if (run.bags != nullptr) run.bags = bags.data() + (run.bags - view.bags.data());
    if (run.weights == nullptr) continue;
    if (weights.empty()) weights.assign(view.weights.begin(), view.weights.end());
    run.weights = weights.data();
  }
}

void WaitingWindows::add(const WindowView& window) {
  if (const std::optional<RowFetch::Ticket> ticket = fetch_.submit()) {
    windows_.emplace_back(window, *ticket);
  } else {
    pool_rows(window.runs);
  }
  if (fetch_.bytes() >= kMostFetchedBytes || windows_.size() == kMostWindows) return pool_all();
  while (pooled_ < windows_.size() && fetch_.has_arrived(windows_[pooled_].ticket)) pool_next();
}

void WaitingWindows::pool_next() {
  const Window& window = windows_[pooled_++];
  fetch_.wait(window.ticket);
  pool_rows(window.runs);
}

void WaitingWindows::pool_all() {
  while (pooled_ < windows_.size()) pool_next();
  windows_.clear();
  pooled_ = 0;
  fetch_.finish();
}

}  // namespace shardwright
