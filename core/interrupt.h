// Lets one thread ask another to give up a long call.

#pragma once

#include <atomic>

#include "shardwright/core/progress.h"

namespace shardwright {

class Interrupt {
 public:
  // Any thread may call it.
  void request() { is_requested_ = true; }
  // Throws ErrorKind::kUnavailable once that has been called.
  void check() const;

  // While it lives, check_interrupt() on this thread checks `interrupt`.
  class Scope {
   public:
    explicit Scope(const Interrupt& interrupt);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const Interrupt* const outer_;
  };

 private:
  std::atomic<bool> is_requested_ = false;
};

// Long work calls this now and then, and last just before it replaces a file or the weights.
void check_interrupt();

// The same for work that this thread hands to others. It must not outlive the thread's Scope.
ProgressCallback until_interrupted();

}  // namespace shardwright
