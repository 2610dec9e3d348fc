#pragma once

#include <chrono>
#include <string>

#include "shardwright/core/progress.h"

namespace shardwright::cli {

// Shows a job's progress on standard error, if that is a terminal and the job has run for a second.
// The line is wiped when this is destroyed.
class ProgressLine {
 public:
  explicit ProgressLine(std::string job) : job_(std::move(job)) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  // Valid while this is.
  ProgressCallback callback();
  void clear();

 private:
  using Clock = std::chrono::steady_clock;

  std::string job_;
  Clock::time_point next_update_ = Clock::now() + std::chrono::seconds(1);
  bool shown_ = false;
};

}  // namespace shardwright::cli
