// `run`, `verify` and `bench` when CONFIG is a package. They then take the whole model.

#pragma once

#include <optional>
#include <span>
#include <string>

#include "shardwright/cli/latency.h"
#include "shardwright/cli/workload.h"

namespace shardwright::cli {

// Its arguments must outlive it. Every rank makes the same call, which returns the exit code.
struct PackageCommands {
  const SharedFlags& shared;
  const Ranks& ranks;
  const Workload& workload;

  // `batch_path` is unset on a rank that has no batch, and `output_path` on one that saves nothing.
  int run(const std::optional<std::string>& batch_path,
          const std::optional<std::string>& output_path) const;
  int verify() const;
  // Without batches it takes the package's example.
  int bench(std::span<const std::string> batch_paths, const TimingOptions& timing) const;
};

}  // namespace shardwright::cli
