#include "shardwright/comm/together.h"

#include <algorithm>
#include <future>

#include "shardwright/comm/round.h"

namespace shardwright {

std::chrono::milliseconds heartbeat_interval(const Communicator& communicator) {
  using std::chrono::milliseconds;
  return std::clamp(communicator.timeout() / 4, milliseconds(1), milliseconds(1000));
}

void together(Communicator& communicator, std::string_view operation,
              const std::function<void(const GiveUpCheck&)>& work) {
  std::promise<std::exception_ptr> outcome;
  const std::shared_future<std::exception_ptr> finished = outcome.get_future();
  const std::shared_future<void> all_finished = std::async(std::launch::async, [&] {
    Round round(communicator, operation);
    for (bool all = false; !all;) {
      const bool done =
          finished.wait_for(heartbeat_interval(communicator)) == std::future_status::ready;
      const std::vector<HeaderPayload> payloads =
          round.exchange_headers(HeaderPayload{done}, done ? finished.get() : nullptr);
      all = std::ranges::all_of(payloads,
                                [](const HeaderPayload& payload) { return payload[0] != 0; });
    }
  });
  const GiveUpCheck check = [&] {
    if (all_finished.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
      all_finished.get();
    }
  };
  outcome.set_value(error_of([&] { work(check); }));
  all_finished.get();
}

}  // namespace shardwright
