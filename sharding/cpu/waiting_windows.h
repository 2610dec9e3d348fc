// The windows of a LookupPipeline whose rows are on their way from disk.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shardwright/quant/cpu/pool_rows.h"
#include "shardwright/sharding/spill/row_fetch.h"

namespace shardwright {

// Runs, and the arrays that they point into.
struct WindowView {
  std::span<const BagRun> runs;
  std::span<const std::byte* const> rows;
  std::span<const float> weights;
  std::span<const BagSlot> bags;
};

// For one thread.
class WaitingWindows {
 public:
  explicit WaitingWindows(Deadline deadline) : fetch_(deadline) {}

  RowFetch& fetch() { return fetch_; }

  // Takes the window whose rows were found since the last call. It is pooled now if they are all
  // there, and copied otherwise. So are earlier ones pooled whose rows have arrived.
  void add(const WindowView& window);
  // Waits for the rest, and ends the fetch's round.
  void pool_all();

 private:
  struct Window {
    Window(const WindowView& view, RowFetch::Ticket awaited);

    RowFetch::Ticket ticket;
    std::vector<BagRun> runs;
    std::vector<const std::byte*> rows;
    std::vector<float> weights;
    std::vector<BagSlot> bags;
  };

  void pool_next();

  RowFetch fetch_;
  std::vector<Window> windows_;
  size_t pooled_ = 0;
};

}  // namespace shardwright
