// The command line's parser. It wraps CLI11, which is slow to compile, so that one file includes
// it.

#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>

#include "shardwright/core/enum_names.h"
#include "shardwright/core/error.h"

namespace CLI {
class App;
}

namespace shardwright::cli {

struct Flag {
  std::string names;       // "-o,--output", or "CONFIG" for an argument without a flag.
  std::string value_name;  // For the help: "FILE".
  std::string help;
  bool required = false;
  bool repeatable = false;  // Otherwise the last value wins.
};

// Text to a number; these throw an error that says what is allowed. "4e3" is a whole number.
int64_t parse_whole_number(const std::string& text, int64_t least, int64_t most);
double parse_number(const std::string& text);

// The flags of one subcommand. Targets must outlive the parsing, and are set only if given.
class FlagSet {
 public:
  explicit FlagSet(CLI::App& app) : app_(&app) {}

  // Later flags are listed under this heading in the help.
  void section(std::string title) { section_ = std::move(title); }

  // An Error that `take` throws is reported under the flag's name.
  void add(const Flag& flag, std::function<void(const std::string&)> take);
  void add_switch(const std::string& name, bool& target, const std::string& help);

  template <typename Target>
  void add_text(const Flag& flag, Target& target) {
    add(flag, [&target](const std::string& text) { target = text; });
  }

  template <typename Target>
  void add_number(const Flag& flag, Target& target) {
    add(flag, [&target](const std::string& text) { target = parse_number(text); });
  }

  // The range's type is the target's.
  template <typename Whole, typename Target>
  void add_whole(const Flag& flag, Target& target, Whole least,
                 Whole most = std::numeric_limits<Whole>::max()) {
    add(flag, [&target, least, most](const std::string& text) {
      target = static_cast<Whole>(parse_whole_number(text, least, most));
    });
  }

  template <NamedEnum E, typename Target>
  void add_enum(const Flag& flag, Target& target) {
    add(flag, [&target](const std::string& text) { target = parse_word<E>(text); });
  }

 private:
  template <NamedEnum E>
  static E parse_word(const std::string& text) {
    const std::optional<E> value = parse_enum<E>(text);
    if (!value) refuse("{} is not one of {}", in_quotes(text), allowed_words<E>());
    return *value;
  }

  CLI::App* app_;
  std::string section_ = "OPTIONS";
};

struct Subcommand {
  std::string name;
  std::string summary;
  std::function<void(FlagSet&)> declare;
};

// Returns the index of the subcommand asked for, or nothing if it printed the help or the version.
// Throws on bad usage.
std::optional<size_t> parse_command_line(std::span<const char* const> arguments,
                                         const std::string& description, const std::string& version,
                                         std::span<const Subcommand> subcommands);

}  // namespace shardwright::cli
