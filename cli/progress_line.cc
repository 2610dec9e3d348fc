#include "shardwright/cli/progress_line.h"

#include <unistd.h>

#include <cstdio>

#include <fmt/format.h>

namespace shardwright::cli {

constexpr const char* kWipeLine = "\r\x1b[K";

ProgressLine::~ProgressLine() {
  if (shown_) std::fputs(kWipeLine, stderr);
}

ProgressCallback ProgressLine::callback() {
  if (isatty(STDERR_FILENO) == 0) return {};
  return [this](int64_t done, int64_t total) {
    if (Clock::now() < next_update_) return;
    next_update_ = Clock::now() + std::chrono::milliseconds(200);
    shown_ = true;
    fmt::print(stderr, "{}{}: {:.0f}%", kWipeLine, job_,
               100 * static_cast<double>(done) / static_cast<double>(total));
  };
}

}  // namespace shardwright::cli
