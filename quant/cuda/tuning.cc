#include "shardwright/quant/cuda/tuning.h"

#include <charconv>
#include <cstdlib>
#include <ranges>

#include "shardwright/core/error.h"

namespace shardwright::cuda {
namespace {

constexpr const char* kVariable = "SHARDWRIGHT_GPU_TUNING";

void set_field(Tuning& tuning, std::string_view name, std::string_view value) {
  const auto number = [&](int least, int most) {
    int parsed = 0;
    const auto [end, error] = std::from_chars(value.begin(), value.end(), parsed);
    if (error == std::errc() && end == value.end() && parsed >= least && parsed <= most) {
      return parsed;
    }
    refuse("{}: {} is {}, but must be a whole number from {} to {}", kVariable, name,
           in_quotes(value), least, most);
  };
  const auto either = [&](int low, int high) {
    if (value == std::to_string(low)) return low;
    if (value == std::to_string(high)) return high;
    refuse("{}: {} is {}, but must be {} or {}", kVariable, name, in_quotes(value), low, high);
  };
  if (name == "kernel") {
    tuning.kernel = parse_enum<LookupKind>(value);
    if (tuning.kernel) return;
    refuse("{}: kernel is {}, but must be one of {}", kVariable, in_quotes(value),
           allowed_words<LookupKind>());
  } else if (name == "block_threads") {
    tuning.shape.threads = either(128, 256);
  } else if (name == "rows_in_flight") {
    tuning.shape.rows_in_flight = either(2, 4);
  } else if (name == "small_call_bags") {
    tuning.small_call_bags = number(0, SmallCall::kMostBags);
  } else if (name == "long_bag_ids") {
    tuning.long_bag_ids = number(1, 1 << 30);
  } else if (name == "ids_per_block") {
    tuning.ids_per_block = number(1, 1 << 30);
  } else if (name == "granule_bytes") {
    tuning.granule_bytes = number(16, 1 << 30);
  } else {
    refuse(
        "{}: there is no {}; there are kernel, block_threads, rows_in_flight, small_call_bags, "
        "long_bag_ids, ids_per_block and granule_bytes",
        kVariable, in_quotes(name));
  }
}

Tuning& current() {
  static Tuning tuning = [] {
    const char* text = std::getenv(kVariable);
    return parse_tuning(text == nullptr ? "" : text);
  }();
  return tuning;
}

}  // namespace

Tuning parse_tuning(std::string_view text) {
  Tuning tuning;
  for (const auto part : std::views::split(text, ',')) {
    const std::string_view setting(part.begin(), part.end());
    const size_t equals = setting.find('=');
    set_field(tuning, setting.substr(0, equals),
              equals == setting.npos ? "" : setting.substr(equals + 1));
  }
  return tuning;
}

const Tuning& tuning() { return current(); }

void set_tuning(const Tuning& next) { current() = next; }

}  // namespace shardwright::cuda
