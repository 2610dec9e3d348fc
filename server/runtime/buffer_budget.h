// Bounds the memory of all requests and responses that are under way.

#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/text.h"
#include "shardwright/server/protocol/status.h"

namespace shardwright::server {

// Any thread may call. It must outlive its reservations.
class BufferBudget {
 public:
  explicit BufferBudget(int64_t limit_bytes) : limit_bytes_(limit_bytes) {}

  int64_t used_bytes() const { return used_bytes_; }

  // For one thread at a time.
  class Reservation {
   public:
    explicit Reservation(BufferBudget& budget) : budget_(&budget) {}
    Reservation(Reservation&& other) noexcept
        : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}
    Reservation& operator=(Reservation&& other) noexcept {
      std::swap(budget_, other.budget_);
      std::swap(bytes_, other.bytes_);
      return *this;
    }
    ~Reservation() { release(); }

    // Throws, and keeps its size, if the budget cannot take the growth.
    void resize(int64_t bytes) {
      const int64_t growth = bytes - bytes_;
      if (bytes > budget_->limit_bytes_) {
        reject(Code::kTooLarge, "the request needs a buffer of {}, but --buffer-memory is {}",
               format_bytes(bytes), format_bytes(budget_->limit_bytes_));
      }
      int64_t used = budget_->used_bytes_;
      do {
        if (used + growth <= budget_->limit_bytes_) continue;
        reject(Code::kOverloaded, "the server is overloaded: its buffers of {} are full",
               format_bytes(budget_->limit_bytes_));
      } while (!budget_->used_bytes_.compare_exchange_weak(used, used + growth));
      bytes_ = bytes;
    }

    void grow(int64_t bytes) { resize(saturating_add(bytes_, bytes)); }
    void release() { budget_->used_bytes_ -= std::exchange(bytes_, 0); }

   private:
    BufferBudget* budget_;
    int64_t bytes_ = 0;
  };

 private:
  const int64_t limit_bytes_;
  std::atomic<int64_t> used_bytes_ = 0;
};

using Reservation = BufferBudget::Reservation;

}  // namespace shardwright::server
