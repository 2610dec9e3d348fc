// What `run`, `verify` and `bench` have in common: they shard a model, perhaps across processes.

#pragma once

#include "shardwright/cli/group_command.h"
#include "shardwright/cli/workload.h"

namespace shardwright::cli {

class ServingCommand : public GroupCommand {
 public:
  int count_ranks() const override;

 protected:
  // Call it last from declare().
  void declare_common(FlagSet& flags);

  // Every rank calls it. With a source rank, only that one opens a checkpoint.
  Workload open_workload() const;

  SharedFlags shared_;
  WorkloadFlags inputs_;
};

}  // namespace shardwright::cli
