// The flags of `serve`.

#pragma once

#include <filesystem>
#include <string>

#include "shardwright/cli/flag_set.h"
#include "shardwright/server/runtime/options.h"

namespace shardwright::cli {

void declare_server(FlagSet& flags, server::ServerOptions& options);

// The path's last part, without its suffix.
std::string default_model_name(const std::filesystem::path& path);

}  // namespace shardwright::cli
