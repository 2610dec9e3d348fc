// A command's place among the processes that run it. By itself, it is rank 0 of 1.

#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardwright/cli/flag_set.h"
#include "shardwright/comm/communicator.h"
#include "shardwright/comm/together.h"
#include "shardwright/sharding/sharded_model.h"

namespace shardwright::cli {

struct Ranks {
  bool start_processes = false;
  std::chrono::milliseconds timeout = kDefaultTimeout;
  GroupOptions group;  // Its communicator is set before the command runs.

  void declare(FlagSet& flags);
  void declare_timeout(FlagSet& flags);  // That flag alone.

  bool in_group() const { return group.communicator != nullptr; }
  int world_size() const { return in_group() ? group.communicator->world_size() : 1; }
  int rank() const { return in_group() ? group.communicator->rank() : 0; }

  // Whether a path has "{rank}" in it, and that path with a rank's number there.
  static bool is_per_rank(const std::string& path);
  static std::string path_of(std::string path, int rank);
  std::string own_path(const std::string& path) const { return path_of(path, rank()); }

  // is_per_rank() for a batch. Refuses one that would be left unread.
  bool has_one_each(const std::string& input, Serving serving) const;

  // Whether this rank has a batch, where not every rank was given one. `holder` always has.
  bool has_batch(Serving serving, bool one_each, int holder = 0) const;

  // All ranks call these in the same order. If `work` throws on one, all throw.
  void together(std::string_view operation, const std::function<void()>& work) const;
  // The same for long work, which should call its argument now and then.
  void together(std::string_view operation,
                const std::function<void(const GiveUpCheck&)>& work) const;
  // The same for work that looks batches up. The model is stopped afterwards.
  void look_up(const ShardedModel& model, const std::function<void()>& work) const;
  // Each rank's values, which must be equally many.
  std::vector<std::vector<int64_t>> gather(const std::vector<int64_t>& own) const;

  // As the launcher states it, if it does.
  std::optional<int> ranks_on_host() const;
  // For --threads 0: this rank's share of the host's CPUs.
  int default_threads() const;
};

}  // namespace shardwright::cli
