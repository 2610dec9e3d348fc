#include "shardwright/core/deadline.h"

#include <algorithm>
#include <utility>

namespace shardwright {
namespace {

thread_local Deadline deadline_of_thread = Deadline::max();

}  // namespace

Deadline current_deadline() { return deadline_of_thread; }

DeadlineScope::DeadlineScope(Deadline deadline)
    : outer_(std::exchange(deadline_of_thread, std::min(deadline_of_thread, deadline))) {}

DeadlineScope::~DeadlineScope() { deadline_of_thread = outer_; }

}  // namespace shardwright
