// An emulated GPU's memory. The caller makes threads take turns.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace shardwright::cuda {

// Touching it is a segmentation fault, except while it is open.
class GuardedMemory {
 public:
  GuardedMemory();

  // Addresses that nothing else gets while the result lives. They start out poisoned.
  std::shared_ptr<std::byte> reserve(int64_t bytes);

  // The first needs the memory to be open.
  static void begin_life(std::byte* block, int64_t bytes);
  static void end_life(std::byte* block, int64_t bytes);

  std::span<const std::byte> addresses() const { return {start_, static_cast<size_t>(used_)}; }

  class Open {
   public:
    explicit Open(const GuardedMemory& memory);
    ~Open();
    Open(const Open&) = delete;
    Open& operator=(const Open&) = delete;

   private:
    const GuardedMemory& memory_;
  };

 private:
  std::byte* const start_;
  int64_t used_ = 0;
  const std::shared_ptr<void> in_use_ = std::make_shared<int>();  // Shared with each reservation.
};

}  // namespace shardwright::cuda
