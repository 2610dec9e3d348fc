#include "shardwright/sharding/store/pins.h"

#include <mutex>

#include "shardwright/core/error.h"
#include "shardwright/core/interrupt.h"

namespace shardwright {
namespace {

// Long against a forward, and short against a group's timeout.
constexpr std::chrono::milliseconds kDelay(20);

}  // namespace

std::shared_ptr<const void> Pins::pin() {
  struct Pin {
    ~Pin() {
      const std::lock_guard lock(pins->mutex_);
      pins->live_.erase(serial);
      pins->changed_.notify_all();
    }

    std::shared_ptr<Pins> pins;
    uint64_t serial = UINT64_MAX;
  };
  const auto pin = std::make_shared<Pin>();
  pin->pins = shared_from_this();

  std::unique_lock<std::mutex> lock(mutex_);
  changed_.wait(lock, [&] { return !is_excluded_; });
  const Clock::time_point until = delayed_until_;
  changed_.wait_until(lock, until, [&] { return Clock::now() >= delayed_until_; });
  pin->serial = next_++;
  live_.insert(pin->serial);
  return pin;
}

Pins::Exclusion::Exclusion(Pins& pins, std::chrono::milliseconds timeout) : pins_(pins) {
  const Clock::time_point start = Clock::now();
  pins.set_excluded(true);
  try {
    std::unique_lock<std::mutex> lock(pins.mutex_);
    while (!pins.changed_.wait_for(lock, kDelay, [&] { return pins.live_.empty(); })) {
      check_interrupt();
      check_timeout(start, timeout);
    }
  } catch (...) {
    pins.set_excluded(false);
    throw;
  }
}

void Pins::mark_used() {
  const std::lock_guard lock(mutex_);
  used_below_ = next_;
}

bool Pins::are_used() const {
  const std::lock_guard lock(mutex_);
  return !live_.empty() && *live_.begin() < used_below_;
}

void Pins::delay_new_pins(bool delays) {
  const std::lock_guard lock(mutex_);
  delayed_until_ = delays ? Clock::now() + kDelay : Clock::time_point();
  changed_.notify_all();
}

void Pins::check_timeout(Clock::time_point start, std::chrono::milliseconds timeout) {
  if (std::chrono::floor<std::chrono::milliseconds>(Clock::now() - start) < timeout) return;
  fail(ErrorKind::kUnavailable,
       "the weights were not changed, because a snapshot from pin() was still held after {} s "
       "(pin_timeout)",
       std::chrono::duration<double>(timeout).count());
}

void Pins::set_excluded(bool is_excluded) {
  const std::lock_guard lock(mutex_);
  is_excluded_ = is_excluded;
  changed_.notify_all();
}

void Pins::reset() {
  std::construct_at(&changed_);
  live_.clear();
  is_excluded_ = false;
}

}  // namespace shardwright
