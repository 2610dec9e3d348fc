#include "shardwright/comm/round.h"

#include <algorithm>
#include <new>

#include <fmt/format.h>

#include "shardwright/core/error.h"
#include "shardwright/core/text.h"

namespace shardwright {
namespace {

// Changes whenever a message between ranks does.
constexpr int32_t kProtocol = 0x53570008;
constexpr size_t kLongestErrorBytes = 1 << 16;

struct Header {
  int32_t protocol = kProtocol;
  ErrorKind error_kind = ErrorKind::kInternal;
  int64_t error_bytes = 0;
  int64_t round = 0;
  std::array<char, 32> operation = {};
  HeaderPayload payload = {};
};
static_assert(std::has_unique_object_representations_v<Header> && sizeof(Header) == 120);

Error as_error(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorKind::kUnavailable, "out of memory"};
  } catch (const std::exception& error) {
    return {ErrorKind::kInternal, error.what()};
  } catch (...) {
    return {ErrorKind::kInternal, "an exception of an unknown type"};
  }
}

template <typename T>
std::vector<MutableBytes> bytes_of_each(std::vector<T>& values) {
  std::vector<MutableBytes> bytes;
  bytes.reserve(values.size());
  for (T& value : values) bytes.push_back(std::as_writable_bytes(std::span(&value, 1)));
  return bytes;
}

}  // namespace

Round::Round(Communicator& communicator, std::string_view operation)
    : communicator_(communicator), turn_(communicator.turn_), operation_(operation) {
  if (!communicator_.failure_.empty()) {
    fail(ErrorKind::kUnavailable, "{} cannot run, because the group is broken: {}", operation_,
         communicator_.failure_);
  }
  const std::lock_guard lock(communicator_.traffic_mutex_);
  number_ = ++communicator_.traffic_.rounds;
}

void Round::abandon(std::string_view step, std::string_view reason) {
  if (communicator_.failure_.empty()) {
    communicator_.failure_ = fmt::format("{} (round {}, {}) failed on rank {}: {}", operation_,
                                         number_, step, communicator_.rank(), reason);
    if (communicator_.backends_.cuda) communicator_.backends_.cuda->give_up();
  }
  throw Error(ErrorKind::kUnavailable, communicator_.failure_);
}

template <typename Call>
void Round::attempt(std::string_view step, const Traffic& moved, const Call& call) {
  const Deadline deadline = Deadline::clock::now() + communicator_.timeout_;
  if (const auto thrown = error_of([&] { call(deadline); })) {
    std::string reason = as_error(thrown).what();
    if (Deadline::clock::now() >= deadline) {
      reason += fmt::format(" (the timeout is {} s)",
                            std::chrono::duration<double>(communicator_.timeout_).count());
    }
    abandon(step, reason);
  }
  const std::lock_guard lock(communicator_.traffic_mutex_);
  ++communicator_.traffic_.collectives;
  communicator_.traffic_.bytes_sent += moved.bytes_sent;
  communicator_.traffic_.bytes_received += moved.bytes_received;
}

void Round::exchange_over(Transport& transport, std::string_view step, std::span<const Bytes> send,
                          std::span<const MutableBytes> receive) {
  Traffic moved;
  for (int peer = 0; peer < communicator_.world_size(); ++peer) {
    if (peer == communicator_.rank()) continue;
    moved.bytes_sent += std::ssize(send[peer]);
    moved.bytes_received += std::ssize(receive[peer]);
  }
  attempt(step, moved, [&](Deadline deadline) { transport.exchange(send, receive, deadline); });
}

void Round::exchange(std::string_view step, std::span<const Bytes> send,
                     std::span<const MutableBytes> receive, DeviceId device) {
  exchange_over(device == DeviceId{} ? *communicator_.host_ : communicator_.backend_for(device),
                step, send, receive);
}

void Round::all_reduce(std::string_view step, const MutableTensorView& contiguous_vector) {
  const DeviceId device = contiguous_vector.device;
  Transport& transport =
      device == DeviceId{} ? *communicator_.host_ : communicator_.backend_for(device);
  const int64_t bytes = communicator_.world_size() > 1 ? contiguous_vector.size_bytes() : 0;
  attempt(step, {.bytes_sent = bytes, .bytes_received = bytes},
          [&](Deadline deadline) { transport.all_reduce(contiguous_vector, deadline); });
}

std::vector<HeaderPayload> Round::exchange_headers(const HeaderPayload& to_all,
                                                   const std::exception_ptr& error) {
  return exchange_headers(std::vector(communicator_.world_size(), to_all), error);
}

std::vector<HeaderPayload> Round::exchange_headers(std::span<const HeaderPayload> payloads,
                                                   const std::exception_ptr& error) {
  const int ranks = communicator_.world_size();
  Header own{.round = number_};
  operation_.copy(own.operation.data(), own.operation.size());
  std::string text;
  if (error) {
    const Error thrown = as_error(error);
    text = *thrown.what() == '\0' ? "an error without a message" : thrown.what();
    text.resize(std::min(text.size(), kLongestErrorBytes));
    own.error_kind = thrown.kind();
    own.error_bytes = std::ssize(text);
  }
  std::vector<Header> sent(ranks, own);
  for (int peer = 0; peer < ranks; ++peer) sent[peer].payload = payloads[peer];
  std::vector<Header> heard(ranks);
  const std::vector<MutableBytes> sent_bytes = bytes_of_each(sent);
  exchange("header", std::vector<Bytes>(sent_bytes.begin(), sent_bytes.end()),
           bytes_of_each(heard));

  for (int peer = 0; peer < ranks; ++peer) {
    if (heard[peer].protocol != kProtocol) {
      abandon("header", fmt::format("rank {} runs another version of Shardwright", peer));
    }
    if (heard[peer].round != number_) {
      abandon("header", fmt::format("rank {} is in round {}", peer, heard[peer].round));
    }
  }
  for (int peer = 0; peer < ranks; ++peer) {
    const auto& name = heard[peer].operation;
    if (name == own.operation) continue;
    refuse(
        "rank {} called {} while rank {} called {}; every rank must make the same calls in "
        "the same order",
        communicator_.rank(), operation_, peer,
        printable(std::string(name.begin(), std::ranges::find(name, '\0'))));
  }

  const auto first = std::ranges::find_if(heard, [](const Header& h) { return h.error_bytes; });
  if (first != heard.end()) {
    const auto culprit = static_cast<int>(first - heard.begin());
    std::string theirs(std::min<size_t>(first->error_bytes, kLongestErrorBytes), '\0');
    std::vector<MutableBytes> receive(ranks);
    receive[culprit] = std::as_writable_bytes(std::span(theirs));
    const Bytes told = culprit == communicator_.rank() ? std::as_bytes(std::span(text)) : Bytes();
    exchange("error", std::vector(ranks, told), receive);
    if (error) std::rethrow_exception(error);
    fail(first->error_kind, "rank {}: {}", culprit, theirs);
  }

  std::vector<HeaderPayload> answers(ranks);
  std::ranges::transform(heard, answers.begin(), &Header::payload);
  return answers;
}

std::vector<std::string> Round::gather_text(std::string_view own) {
  std::vector<std::string> texts;
  for (const HeaderPayload& payload : exchange_headers(HeaderPayload{std::ssize(own)}))
    texts.emplace_back(payload[0], '\0');
  std::vector<MutableBytes> receive;
  receive.reserve(texts.size());
  for (std::string& text : texts) receive.push_back(std::as_writable_bytes(std::span(text)));
  exchange("text", std::vector<Bytes>(texts.size(), std::as_bytes(std::span(own))), receive);
  return texts;
}

}  // namespace shardwright
