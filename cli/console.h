// What the commands print, and what a stream that is closed or full does to them.
//
// Standard output holds a result, so failing to write it fails the command. A command prints it
// before it replaces any file, so that its exit code also says whether the file is the new one.
// Standard error holds notes, which a command does without if they cannot be written.

#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/format.h>

namespace shardwright::cli {

// Call it first. Or a file that is opened could get a closed stream's number, and then its text.
void hold_closed_streams();

void write_note(std::string_view text);

template <typename... Args>
void note(fmt::format_string<Args...> format, Args&&... args) {
  write_note(fmt::format(format, std::forward<Args>(args)...));
}

// To standard output, at once. If that is where the command's `file` goes, it is a note instead.
void print_result(std::string_view text, const std::optional<std::string>& file = {});

// Throws unless all that was printed to standard output has been written.
void flush_results();

}  // namespace shardwright::cli
