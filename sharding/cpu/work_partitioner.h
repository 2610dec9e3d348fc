// Shares work among threads. Jobs lie end to end on a line of cost, which is cut into equal tasks.
// A cut inside a job divides it; both neighbours compute the same cut, so each part runs once.

#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "shardwright/quant/resident_columns.h"

namespace shardwright {

// Rough times to read one stored row, and to write one output row. At batch 512 they are within a
// factor of 1.5 of those on the grid of docs/performance.md.
inline double id_cost_ns(const StoredShape& shape) {
  return 2 + 0.06 * static_cast<double>(row_bytes(shape.type, shape.columns));
}
inline double row_cost_ns(int64_t output_bytes) {
  return 5 + 0.06 * static_cast<double>(output_bytes);
}

class WorkPartitioner {
 public:
  // Keeps its memory.
  void clear() { cost_before_.assign(1, 0); }

  // No job is free, so that each falls in some task.
  void add(double cost_ns) { cost_before_.push_back(cost_before_.back() + 1 + cost_ns); }

  // How many tasks the jobs are worth. Each task that `may_wait` for a disk does so by itself, and
  // with buffers of its own, so there are few of those.
  int64_t count_tasks(int threads, bool may_wait = false) const {
    if (threads <= 1 || cost_before_.back() < kLeastSharedNs) return 1;
    return std::clamp<int64_t>(
        static_cast<int64_t>(cost_before_.back() / kLeastTaskNs), 1,
        may_wait ? std::min(threads, kMostWaitingTasks) : int64_t{threads} * kTasksPerThread);
  }

  // Calls part(job, from, to) for each job that the task touches, with the fractions of it.
  template <typename Part>
  void for_each_part(int64_t task, int64_t tasks, const Part& part) const {
    const auto cut = [&](int64_t index) {
      return cost_before_.back() * (static_cast<double>(index) / static_cast<double>(tasks));
    };
    const double from = cut(task);
    const double to = cut(task + 1);
    size_t job = std::ranges::upper_bound(cost_before_, from) - cost_before_.begin() - 1;
    for (; job + 1 < cost_before_.size() && cost_before_[job] < to; ++job) {
      part(job, fraction(job, from), fraction(job, to));
    }
  }

 private:
  // Waking a thread takes tens of microseconds, so less work than this is not worth sharing: at
  // a third of it, two threads were up to 30% slower than one.
  static constexpr double kLeastSharedNs = 60'000;
  // Many more tasks than threads, so that a late thread or a poor estimate costs little.
  static constexpr double kLeastTaskNs = 12'000;
  static constexpr int kTasksPerThread = 16;
  static constexpr int kMostWaitingTasks = 8;

  double fraction(size_t job, double cost) const {
    return std::clamp((cost - cost_before_[job]) / (cost_before_[job + 1] - cost_before_[job]), 0.0,
                      1.0);
  }

  std::vector<double> cost_before_ = {0};  // Of the jobs before each one, and then of all.
};

}  // namespace shardwright
