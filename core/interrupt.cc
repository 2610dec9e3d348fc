#include "shardwright/core/interrupt.h"

#include <utility>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

thread_local const Interrupt* current = nullptr;

}  // namespace

void Interrupt::check() const {
  if (is_requested_) fail(ErrorKind::kUnavailable, "the call was interrupted");
}

Interrupt::Scope::Scope(const Interrupt& interrupt) : outer_(std::exchange(current, &interrupt)) {}

Interrupt::Scope::~Scope() { current = outer_; }

void check_interrupt() {
  if (current != nullptr) current->check();
}

ProgressCallback until_interrupted() {
  if (current == nullptr) return {};
  return [interrupt = current](int64_t /*done*/, int64_t /*total*/) { interrupt->check(); };
}

}  // namespace shardwright
