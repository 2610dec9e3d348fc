// Keeps the versions in memory in step with the files: the highest that loads and, in a fleet, one
// more that front ends still use. One thread does all the loading, so requests never wait for it.

#pragma once

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardwright/core/interrupt.h"
#include "shardwright/server/model/model_version.h"
#include "shardwright/server/runtime/periodic.h"

namespace shardwright::server {

// A version counts as in use for this long after a front end has last named it.
inline constexpr Clock::duration kLease = std::chrono::seconds(3);

struct HeldVersion {
  std::shared_ptr<ModelVersion> version;
  bool is_retired = false;  // Its files have been removed or replaced.
};

// Any thread may call. Whoever takes a version must drop it soon, because a load may wait for that.
class Repository {
 public:
  // `options` must outlive it.
  Repository(const ServerOptions& options, OpenTables open);

  // Loads the first version, or throws why none loads. Then it watches the files.
  void start();
  // Gives up any load, also that of start().
  void interrupt() { interrupt_.request(); }
  void stop() { watcher_.stop(); }

  // The one to serve comes first. Empty before the first load.
  std::vector<HeldVersion> held() const;
  // By number, the cause for each folder that was passed over.
  std::map<int64_t, std::string> rejected() const;
  // The numbers of all folders, the highest first.
  std::vector<int64_t> listed() const;

  // Renews a version's lease.
  void keep(const ModelVersion& version);
  // Asks for a version or an update that is missing here.
  void want(int64_t number, int64_t updates);
  // Prefers lower versions to these, for the time of a lease, since another process rejects them.
  void pass_over(std::span<const int64_t> numbers);
  // Treats a version as one that did not load.
  void discard(const ModelVersion& version, const Error& error);

  void report(Scrape& scrape) const;

 private:
  struct Slot : HeldVersion {
    VersionFiles files;        // Its updates are those that have been applied.
    Clock::time_point used;    // When a front end last named it.
    Clock::time_point newest;  // When it last was the one to serve.
    std::optional<UpdateEntry> bad_update;
    std::string reported;  // The last complaint about its updates.
    std::optional<Error> discarded;
  };
  struct Failure {
    Stamp stamp;
    Clock::time_point retry;
    Status status;
  };
  struct Wanted {
    int64_t number = 0;
    int64_t updates = 0;
  };

  void tick();
  void scan();
  const VersionFiles* files_of(int64_t number) const;
  bool is_passed_over(int64_t number) const;
  void drop_discarded();
  void put_first(const Slot& slot);
  void load_wanted(const Wanted& wanted);
  // Follows changes to the files of a lower version, if front ends still use that.
  void reload_if_in_use();

  // These return null if the version cannot be had now. Making room does not drop `spared`.
  Slot* find_or_load(const VersionFiles& files, const Slot* spared);
  Slot* try_load(const VersionFiles& files, const Slot* spared);
  Slot* load(const VersionFiles& files, const Slot* spared);
  Stamp stamp_of_attempt(const VersionFiles& files) const;
  void record_failure(const VersionFiles& files, const std::exception& error);
  bool make_room(const Slot* spared);
  void apply_updates(Slot& slot, const VersionFiles& files);
  void drop(const Slot& slot);
  void drop_unused();

  const ServerOptions& options_;
  const OpenTables open_;
  Interrupt interrupt_;
  Clock::time_point scanned_;
  std::string path_problem_;
  std::atomic<int64_t> load_failures_ = 0;
  std::atomic<int64_t> update_failures_ = 0;

  // Only the loading thread changes the first three, apart from Slot::used and Slot::discarded.
  mutable std::mutex mutex_;
  std::list<Slot> slots_;
  std::map<int64_t, Failure> failures_;
  std::vector<VersionFiles> listed_;
  std::optional<Wanted> wanted_;
  std::map<int64_t, Clock::time_point> passed_over_;  // When a front end last said so.

  Periodic watcher_;
};

}  // namespace shardwright::server
