// A command that can run as one process for each rank. run_program() starts or joins the group.

#pragma once

#include "shardwright/cli/command.h"
#include "shardwright/cli/ranks.h"

namespace shardwright::cli {

class GroupCommand : public Command {
 public:
  Ranks& ranks() { return ranks_; }

  // How many processes to start, if ranks().start_processes is set.
  virtual int count_ranks() const = 0;

 protected:
  Ranks ranks_;
};

}  // namespace shardwright::cli
