#include "shardwright/cli/flag_set.h"

#include <charconv>
#include <cmath>
#include <string_view>
#include <vector>

#include <CLI/CLI.hpp>
#include <fmt/ranges.h>

#include "shardwright/formats/sizes.h"

namespace shardwright::cli {
namespace {

template <typename Number>
std::optional<Number> parse_all(const std::string& text) {
  Number value{};
  const char* end = text.data() + text.size();
  const std::from_chars_result result = std::from_chars(text.data(), end, value);
  return result.ec == std::errc() && result.ptr == end ? std::optional(value) : std::nullopt;
}

[[noreturn]] void refuse_extra(const CLI::App& command, const std::string& argument) {
  std::vector<std::string> names;
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
  }
  const std::vector<std::string_view> known(names.begin(), names.end());
  refuse("`{}` does not take {}{}; see `shardwright {} --help`", command.get_name(),
         in_quotes(argument), did_you_mean(argument.substr(0, argument.find('=')), known),
         command.get_name());
}

}  // namespace

int64_t parse_whole_number(const std::string& text, int64_t least, int64_t most) {
  std::optional<int64_t> value = parse_all<int64_t>(text);
  const std::optional<double> real = parse_all<double>(text);
  if (!value && real && std::abs(*real) <= 0x1p53 && *real == std::floor(*real)) {
    refuse_thousands_point(text);
    value = static_cast<int64_t>(*real);
  }
  if (value && *value >= least && *value <= most) return *value;
  refuse("{} is not a whole number from {} to {}", in_quotes(text), least, most);
}

double parse_number(const std::string& text) {
  const std::optional<double> value = parse_all<double>(text);
  if (!value || !std::isfinite(*value)) refuse("{} is not a number", in_quotes(text));
  return *value;
}

void FlagSet::add(const Flag& flag, std::function<void(const std::string&)> take) {
  const std::string name = flag.names.substr(flag.names.rfind(',') + 1);
  const auto take_all = [name, take = std::move(take)](const CLI::results_t& values) {
    try {
      for (const std::string& value : values) take(value);
    } catch (const Error& error) {
      fail(error.kind(), "{}: {}", name, error.what());
    }
    return true;
  };
  app_->add_option(flag.names, take_all, flag.help)
      ->type_name(flag.value_name)
      ->group(section_)
      ->required(flag.required)
      ->multi_option_policy(flag.repeatable         ? CLI::MultiOptionPolicy::TakeAll
                            : name.starts_with('-') ? CLI::MultiOptionPolicy::TakeLast
                                                    : CLI::MultiOptionPolicy::Throw);
}

void FlagSet::add_switch(const std::string& name, bool& target, const std::string& help) {
  app_->add_flag(name, target, help)->group(section_);
}

std::optional<size_t> parse_command_line(std::span<const char* const> arguments,
                                         const std::string& description, const std::string& version,
                                         std::span<const Subcommand> subcommands) {
  CLI::App app(description, "shardwright");
  app.set_version_flag("--version", version, "Print the version and exit");
  app.require_subcommand(0, 1);
  app.allow_extras();
  std::vector<CLI::App*> apps;
  std::vector<std::string_view> names;
  for (const Subcommand& subcommand : subcommands) {
    names.push_back(subcommand.name);
    FlagSet flags(*apps.emplace_back(app.add_subcommand(subcommand.name, subcommand.summary)));
    subcommand.declare(flags);
  }
  const auto chosen = [&] {
    return std::ranges::find_if(apps, [](const CLI::App* other) { return other->parsed(); });
  };
  std::string fault;
  try {
    app.parse(static_cast<int>(arguments.size()), arguments.data());
  } catch (const CLI::Success& help) {
    app.exit(help);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    fault = printable(error.what());
  }
  if (chosen() == apps.end() || !app.remaining().empty()) {
    const std::string given = app.remaining().empty() ? "" : app.remaining().front();
    refuse("{}; the commands are {}. See `shardwright --help`",
           given.empty() ? "a command is needed"
                         : in_quotes(given) + " is not a command" + did_you_mean(given, names),
           fmt::join(names, ", "));
  }
  // A misspelt flag explains more than the missing one that it causes.
  const CLI::App& command = **chosen();
  if (!command.remaining().empty()) refuse_extra(command, command.remaining().front());
  if (!fault.empty()) refuse("{}; see `shardwright {} --help`", fault, command.get_name());
  return chosen() - apps.begin();
}

}  // namespace shardwright::cli
