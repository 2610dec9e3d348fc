// What `run`, `verify` and `bench` have in common: they shard a model, perhaps across processes.

#pragma once

#include "shardwright/cli/command.h"
#include "shardwright/cli/ranks.h"
#include "shardwright/cli/workload.h"

namespace shardwright::cli {

class ServingCommand : public Command {
 public:
  Ranks& ranks() { return ranks_; }

  // How many processes --processes starts.
  int count_ranks() const;

 protected:
  // Call it last from declare().
  void declare_common(FlagSet& flags);

  // Every rank calls it. With a source rank, only that one opens a checkpoint.
  Workload open_workload() const;

  SharedFlags shared_;
  WorkloadFlags inputs_;
  Ranks ranks_;
};

}  // namespace shardwright::cli
