// One numbered operation of a group: a header from every rank to every rank, then any data steps
// that the headers call for. The collectives and the engine's requests are all rounds.
//
// A round has the communicator to itself while it lives. Only exchange_headers() checks anything:
// the sizes of the later steps must follow from what the headers said.

#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardwright/comm/communicator.h"

namespace shardwright {

// The part of a header that belongs to the operation.
using HeaderPayload = std::array<int64_t, 8>;

class Round {
 public:
  // Waits for its turn. `operation` must outlive it; ranks compare its first 32 characters.
  Round(Communicator& communicator, std::string_view operation);

  // Sends payloads[r] to rank r, and returns the payload from each rank. Every rank throws instead,
  // and the group stays usable, if they are in different operations or any has an `error`. Those
  // that have one throw their own; the others throw the lowest such rank's.
  std::vector<HeaderPayload> exchange_headers(std::span<const HeaderPayload> payloads,
                                              const std::exception_ptr& error = {});
  std::vector<HeaderPayload> exchange_headers(const HeaderPayload& to_all,
                                              const std::exception_ptr& error = {});

  // `step` names the data in errors.
  void exchange(std::string_view step, std::span<const Bytes> send,
                std::span<const MutableBytes> receive, DeviceId device = {});
  void all_reduce(std::string_view step, const MutableTensorView& contiguous_vector);

  // Each rank's text, whatever its length.
  std::vector<std::string> gather_text(std::string_view own);

  // For a rank that cannot take a step that the others expect: breaks the group, and throws.
  [[noreturn]] void abandon(std::string_view step, std::string_view reason);

 private:
  template <typename Call>
  void attempt(std::string_view step, const Traffic& moved, const Call& call);
  void exchange_over(Transport& transport, std::string_view step, std::span<const Bytes> send,
                     std::span<const MutableBytes> receive);

  Communicator& communicator_;
  const std::lock_guard<std::mutex> turn_;
  const std::string_view operation_;
  int64_t number_ = 0;
};

// For work between two steps. A rank that fails there cannot send what the others are waiting for.
template <typename Work>
void or_abandon(Round& round, std::string_view step, const Work& work) {
  try {
    work();
  } catch (const std::exception& error) {
    round.abandon(step, error.what());
  }
}

// Runs `body`, and returns what it threw, if anything.
template <typename Body>
std::exception_ptr error_of(const Body& body) {
  try {
    body();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace shardwright
