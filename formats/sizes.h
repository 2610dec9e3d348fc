// Sizes as people write them.

#pragma once

#include <cstdint>
#include <string_view>

namespace shardwright {

// The bytes in "80GiB", "16 GB", "1.5 tib", "64Gi" or "4096". KB to PB are powers of 1000, KiB to
// PiB powers of 1024. Refuses anything else, "80G" included, which could be either.
int64_t parse_size(std::string_view text);

// For a number that must be whole. "1.000" is one, but where a point marks thousands it is 1000.
void refuse_thousands_point(std::string_view number);

}  // namespace shardwright
