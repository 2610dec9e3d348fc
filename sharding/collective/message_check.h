// Checks of what another rank sends. Ranks run the same code on the same plan, so a message that
// fails one was damaged on its way, or comes from a faulty rank.

#pragma once

#include <cstddef>
#include <cstdint>

#include "shardwright/core/error.h"
#include "shardwright/sharding/collective/round_exchange.h"

namespace shardwright {

inline void require_sound(bool condition, size_t sender) {
  if (!condition) fail(ErrorKind::kInternal, "the message from rank {} is malformed", sender);
}

constexpr bool within(int64_t value, int64_t limit) { return value >= 0 && value <= limit; }

// The sizes in a round's header.
inline void check_load(const Load& load, size_t sender) {
  constexpr int64_t kMostBytes = int64_t{1} << 44;  // Their sum over all ranks cannot overflow.
  require_sound(within(load.question_bytes, kMostBytes) && within(load.answer_bytes, kMostBytes) &&
                    within(load.questions, load.question_bytes),
                sender);
}

}  // namespace shardwright
