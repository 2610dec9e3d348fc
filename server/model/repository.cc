#include "shardwright/server/model/repository.h"

#include <malloc.h>

#include <algorithm>
#include <utility>

#include "shardwright/server/runtime/log.h"

namespace shardwright::server {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMostVersions = 2;
constexpr size_t kMostStates = 1024;  // Of one version. Every check lists them.
constexpr Clock::duration kTick = 200ms;
// After a failure that was the machine's and not the files'.
constexpr Clock::duration kRetry = 30s;

bool is_same_version(const VersionFiles& a, const VersionFiles& b) {
  return a.number == b.number && a.stamp == b.stamp;
}

// Whether loading `now` would lead through what has been `loaded`.
bool continues(const VersionFiles& now, const VersionFiles& loaded) {
  return is_same_version(now, loaded) &&
         std::ranges::mismatch(loaded.updates, now.updates).in1 == loaded.updates.end();
}

void warn_of_other_keys(const ModelVersion& old, const ModelVersion& next) {
  if (old.model() == nullptr || old.model()->signature().keys() == next.model()->signature().keys())
    return;
  log_warning("keys_changed",
              {{"version", next.number()},
               {"reason", "requests without the parameter 'keys' are now read in another order"}});
}

}  // namespace

Repository::Repository(const ServerOptions& options, OpenTables open)
    : options_(options), open_(std::move(open)) {}

void Repository::start() {
  const Interrupt::Scope scope(interrupt_);
  scan();
  if (slots_.empty()) {
    const auto& [code, message] = failures_.rbegin()->second.status;
    throw RequestError(code, message);
  }
  if (!slots_.front().version->has_room_for_another()) {
    log_warning(
        "no_room_for_rollout",
        {{"reason", "two versions do not fit in memory, so a roll-out needs a rolling restart"}});
  }
  watcher_.start(std::min(kTick, options_.poll), [this] { tick(); });
}

void Repository::tick() {
  const Interrupt::Scope scope(interrupt_);
  std::unique_lock lock(mutex_);
  const bool is_due = wanted_ || Clock::now() - scanned_ >= options_.poll;
  lock.unlock();
  try {
    if (is_due) scan();
    drop_unused();
    if (is_due) path_problem_.clear();
  } catch (const std::exception& error) {
    if (std::exchange(path_problem_, error.what()) != error.what())
      log_warning("scan_failed", {{"reason", error.what()}});
  }
}

void Repository::scan() {
  std::unique_lock lock(mutex_);
  const std::optional<Wanted> wanted = std::exchange(wanted_, std::nullopt);
  lock.unlock();
  scanned_ = Clock::now();
  std::vector<VersionFiles> listed = list_versions(options_.path);
  lock.lock();
  listed_.swap(listed);
  std::erase_if(failures_, [&](const auto& entry) { return files_of(entry.first) == nullptr; });
  std::erase_if(passed_over_, [&](const auto& entry) { return entry.second < scanned_ - kLease; });
  lock.unlock();

  drop_discarded();
  // The lower ones get their updates too, since front ends may not have left them yet.
  for (Slot& slot : slots_) {
    const VersionFiles* const files = files_of(slot.files.number);
    if (files != nullptr && continues(*files, slot.files)) apply_updates(slot, *files);
  }
  const Slot* newest = nullptr;
  for (auto files = listed_.begin(); files != listed_.end() && newest == nullptr; ++files) {
    if (!is_passed_over(files->number)) newest = find_or_load(*files, nullptr);
  }
  if (newest == nullptr) return;
  put_first(*newest);
  if (wanted) load_wanted(*wanted);
  reload_if_in_use();
}

const VersionFiles* Repository::files_of(int64_t number) const {
  const auto found = std::ranges::find(listed_, number, &VersionFiles::number);
  return found == listed_.end() ? nullptr : &*found;
}

bool Repository::is_passed_over(int64_t number) const {
  const std::lock_guard lock(mutex_);
  // The process that rejects it must still notice a repair.
  return passed_over_.contains(number) && !failures_.contains(number);
}

void Repository::drop_discarded() {
  std::unique_lock lock(mutex_);
  const auto slot =
      std::ranges::find_if(slots_, [](const Slot& each) { return each.discarded.has_value(); });
  lock.unlock();
  if (slot == slots_.end()) return;
  const VersionFiles files = slot->files;
  const Error error = *slot->discarded;
  drop(*slot);
  record_failure(files, error);
}

void Repository::put_first(const Slot& slot) {
  const std::lock_guard lock(mutex_);
  const auto first = std::ranges::find(slots_, slot.version, &Slot::version);
  if (first != slots_.begin()) warn_of_other_keys(*slots_.front().version, *slot.version);
  slots_.splice(slots_.begin(), slots_, first);
  for (Slot& other : slots_) {
    const VersionFiles* const files = files_of(other.files.number);
    const bool is_replaced =
        other.files.number == slot.files.number && !continues(*files, other.files);
    other.is_retired = &other != &slot && (files == nullptr || is_replaced);
  }
}

void Repository::load_wanted(const Wanted& wanted) {
  const Slot& newest = slots_.front();
  const VersionFiles* const files = files_of(wanted.number);
  if (files == nullptr || wanted.number > newest.files.number) return;
  const Slot* slot = find_or_load(*files, &newest);
  const auto has_forgotten = [&](const Slot& each) {
    const RankShards* const shards = each.version->shards();
    return each.files.number != wanted.number ||
           (shards != nullptr && shards->states().front().updates > wanted.updates);
  };
  // Another rank is stuck at an update that lies before this one's history.
  if (slot != nullptr && std::ranges::all_of(slots_, has_forgotten) &&
      wanted.updates < std::ssize(files->updates)) {
    VersionFiles earlier = *files;
    earlier.updates.resize(wanted.updates);
    slot = try_load(earlier, &newest);
  }
  if (slot != nullptr) keep(*slot->version);
}

void Repository::reload_if_in_use() {
  std::unique_lock lock(mutex_);
  const Slot& lower = slots_.back();
  const VersionFiles* const files = files_of(lower.files.number);
  if (lower.files.number == slots_.front().files.number || lower.used < Clock::now() - kLease ||
      files == nullptr || continues(*files, lower.files)) {
    return;
  }
  lock.unlock();
  // The highest version makes room for it, since front ends have no use for that one.
  if (const Slot* const slot = try_load(*files, &lower)) {
    keep(*slot->version);
    put_first(*slot);
  }
}

Repository::Slot* Repository::find_or_load(const VersionFiles& files, const Slot* spared) {
  for (Slot& slot : slots_) {
    if (continues(files, slot.files)) return &slot;
  }
  if (Slot* const slot = try_load(files, spared)) return slot;
  // If its files have been damaged, what was loaded from them goes on.
  const auto loaded = std::ranges::find_if(
      slots_, [&](const Slot& slot) { return slot.files.number == files.number; });
  return loaded == slots_.end() ? nullptr : &*loaded;
}

Stamp Repository::stamp_of_attempt(const VersionFiles& files) const {
  // Updates can fail a load only by being fewer than those that have been applied.
  const bool is_held = std::ranges::any_of(
      slots_, [&](const Slot& slot) { return is_same_version(slot.files, files); });
  Stamp stamp = files.stamp;
  for (const UpdateEntry& update : is_held ? files.updates : std::vector<UpdateEntry>())
    stamp += update.stamp;
  return is_held ? stamp + files.updates_problem : stamp;
}

Repository::Slot* Repository::try_load(const VersionFiles& files, const Slot* spared) {
  const auto failed = failures_.find(files.number);
  if (failed != failures_.end() && failed->second.stamp == stamp_of_attempt(files) &&
      Clock::now() < failed->second.retry)
    return nullptr;
  try {
    return load(files, spared);
  } catch (const std::exception& error) {
    check_interrupt();
    record_failure(files, error);
    return nullptr;
  }
}

Repository::Slot* Repository::load(const VersionFiles& files, const Slot* spared) {
  if (!make_room(spared)) return nullptr;
  const Clock::time_point start = Clock::now();
  Slot slot;
  slot.version = std::make_shared<ModelVersion>(
      files, options_, open_, slots_.empty() ? nullptr : slots_.front().version.get());
  slot.files = files;
  slot.files.updates.clear();
  apply_updates(slot, files);
  for (const Slot& other : slots_) {
    const bool loses_updates = is_same_version(other.files, files) &&
                               slot.files.updates.size() < other.files.updates.size();
    if (loses_updates && (files.has_gap || slot.files.updates.size() < files.updates.size()))
      refuse("an update that was applied has been damaged or removed: {}", slot.reported);
  }
  if (std::ranges::none_of(list_versions(options_.path),
                           [&](const VersionFiles& now) { return is_same_version(now, files); })) {
    refuse("the files of version {} changed while they were being loaded", files.number);
  }
  slot.newest = Clock::now();
  log_info("version_loaded",
           {{"version", files.number},
            {"updates", slot.files.updates.size()},
            {"seconds",
             fmt::format("{:.3f}", std::chrono::duration<double>(slot.newest - start).count())}});
  const std::lock_guard lock(mutex_);
  failures_.erase(files.number);
  return &slots_.emplace_back(std::move(slot));
}

void Repository::record_failure(const VersionFiles& files, const std::exception& error) {
  ++load_failures_;
  const Status status = status_of(error);
  const bool may_pass = status.code == Code::kUnavailable || status.code == Code::kOverloaded;
  const std::lock_guard lock(mutex_);
  Failure& failure = failures_[files.number];
  if (failure.status.message != status.message)
    log_warning("version_rejected", {{"version", files.number}, {"reason", status.message}});
  failure = {stamp_of_attempt(files), may_pass ? Clock::now() + kRetry : Clock::time_point::max(),
             status};
}

bool Repository::make_room(const Slot* spared) {
  if (slots_.size() < kMostVersions) return true;
  std::unique_lock lock(mutex_);
  const Clock::time_point leased_since = Clock::now() - kLease;
  // From the back, so that the newest goes only if front ends use the other instead.
  const auto unused = std::ranges::find_if(slots_.rbegin(), slots_.rend(), [&](const Slot& slot) {
    return &slot != spared && slot.used < leased_since;
  });
  lock.unlock();
  if (unused != slots_.rend()) drop(*unused);
  return slots_.size() < kMostVersions;
}

void Repository::apply_updates(Slot& slot, const VersionFiles& files) {
  if (!slot.version->holds_rows()) return;
  const auto complain = [&](const std::string& reason) {
    if (std::exchange(slot.reported, reason) == reason || reason.empty()) return;
    ++update_failures_;
    log_warning("update_rejected", {{"version", files.number}, {"reason", reason}});
  };
  for (const UpdateEntry& update : std::span(files.updates).subspan(slot.files.updates.size())) {
    if (update == slot.bad_update) return;
    check_interrupt();
    if (RankShards* const shards = slot.version->shards()) {
      while (shards->history_bytes() > kMaxHistoryBytes || shards->states().size() > kMostStates) {
        if (!shards->forget_oldest(Clock::now(), Clock::now() - kLease)) {
          return complain(printable(update.path.native()) +
                          " waits until the front ends have moved on to the updates before it");
        }
      }
    }
    try {
      slot.version->apply_update(update.path);
    } catch (const std::exception& error) {
      if (status_of(error).code == Code::kInvalid) slot.bad_update = update;
      return complain(fmt::format("{}: {}", printable(update.path.native()), error.what()));
    }
    slot.files.updates.push_back(update);
    log_info("update_applied", {{"version", files.number}, {"update", slot.files.updates.size()}});
  }
  complain(files.updates_problem);
}

void Repository::drop(const Slot& slot) {
  std::shared_ptr<ModelVersion> version = slot.version;
  {
    const std::lock_guard lock(mutex_);
    slots_.remove_if([&](const Slot& other) { return other.version == version; });
  }
  // So that no request has to free it, and the next load finds its memory.
  while (version.use_count() > 1) std::this_thread::sleep_for(1ms);
  const int64_t number = version->number();
  version.reset();
  malloc_trim(0);
  log_info("version_dropped", {{"version", number}});
}

void Repository::drop_unused() {
  const Clock::duration keep = std::max(options_.keep, kLease);
  const Clock::time_point now = Clock::now();
  for (const Slot& slot : slots_) {
    RankShards* const shards = slot.version->shards();
    while (shards != nullptr && shards->forget_oldest(now - keep, now - kLease)) {
    }
  }
  if (!slots_.empty()) slots_.front().newest = now;
  if (slots_.size() < 2) return;
  std::unique_lock lock(mutex_);
  const Slot& other = slots_.back();
  if (options_.is_in_fleet() && now - std::max(other.used, other.newest) < keep) return;
  lock.unlock();
  drop(other);
}

std::vector<HeldVersion> Repository::held() const {
  const std::lock_guard lock(mutex_);
  return {slots_.begin(), slots_.end()};
}

std::map<int64_t, std::string> Repository::rejected() const {
  const std::lock_guard lock(mutex_);
  std::map<int64_t, std::string> causes;
  for (const auto& [number, failure] : failures_) causes[number] = failure.status.message;
  return causes;
}

std::vector<int64_t> Repository::listed() const {
  const std::lock_guard lock(mutex_);
  std::vector<int64_t> numbers(listed_.size());
  std::ranges::transform(listed_, numbers.begin(), &VersionFiles::number);
  return numbers;
}

void Repository::keep(const ModelVersion& version) {
  const std::lock_guard lock(mutex_);
  for (Slot& slot : slots_) {
    if (slot.version.get() == &version) slot.used = Clock::now();
  }
}

void Repository::want(int64_t number, int64_t updates) {
  const std::lock_guard lock(mutex_);
  wanted_ = {number, updates};
  const auto slot =
      std::ranges::find_if(slots_, [&](const Slot& each) { return each.files.number == number; });
  if (slot != slots_.end()) slot->used = Clock::now();
}

void Repository::pass_over(std::span<const int64_t> numbers) {
  const std::lock_guard lock(mutex_);
  for (const int64_t number : numbers) {
    if (files_of(number) != nullptr) passed_over_[number] = Clock::now();
  }
}

void Repository::discard(const ModelVersion& version, const Error& error) {
  const std::lock_guard lock(mutex_);
  for (Slot& slot : slots_) {
    if (slot.version.get() == &version && !slot.discarded) slot.discarded = error;
  }
  wanted_ = {version.number(), kUnlimited};
}

void Repository::report(Scrape& scrape) const {
  for (const auto& [version, is_retired] : held()) {
    version->report(scrape);
    if (is_retired || !version->holds_rows()) continue;
    scrape.add({"version_updates", "Update files that this process has applied to a version."},
               version->updates(), {{"version", std::to_string(version->number())}});
  }
  scrape.add({"rejected_versions", "Version folders that are there and do not load."},
             rejected().size());
  scrape.add({"load_failures_total", "Attempts to load a version that failed."},
             load_failures_.load());
  scrape.add({"update_failures_total", "Update files that were refused or put off."},
             update_failures_.load());
}

}  // namespace shardwright::server
