// Wording shared by error messages and reports.

#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace shardwright {

// Text with control characters escaped, so that a name from a file cannot drive a terminal.
std::string printable(std::string_view text);

// printable(text) in single quotes, shortened if it is very long.
std::string in_quotes(std::string_view text);

// "1.50 GiB", "212 B".
std::string format_bytes(int64_t bytes);

// "1 rank", "4 ranks".
std::string counted(int64_t count, std::string_view noun);

bool equal_ignoring_case(std::string_view a, std::string_view b);

// The candidate with the fewest edits from `word`; empty if there are no candidates.
std::string_view nearest_word(std::string_view word, std::span<const std::string_view> candidates);

// " (did you mean 'x'?)" if a candidate is close enough to be a slip of the hand, else nothing.
std::string did_you_mean(std::string_view word, std::span<const std::string_view> candidates);

}  // namespace shardwright
