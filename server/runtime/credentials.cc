#include "shardwright/server/runtime/credentials.h"

#include <openssl/crypto.h>

#include <algorithm>

#include "shardwright/core/text.h"
#include "shardwright/formats/input_file.h"
#include "shardwright/formats/json_text.h"
#include "shardwright/server/protocol/status.h"

namespace shardwright::server {
namespace {

using Path = std::optional<std::filesystem::path>;

constexpr int64_t kMaxPemBytes = 1 << 20;
constexpr int64_t kMaxTokenBytes = 4096;

std::string read_text(const std::filesystem::path& path, int64_t limit_bytes) {
  return to_utf8(read_whole_file(path, limit_bytes), path.native());
}

std::string read_pem(const Path& path, std::string_view label) {
  if (!path) return "";
  std::string text = read_text(*path, kMaxPemBytes);
  if (text.find(fmt::format("{}-----", label)) == std::string::npos) {
    refuse("{} holds no {} in PEM form", printable(path->native()), label);
  }
  if (text.find("ENCRYPTED") != std::string::npos) {
    refuse("{} is encrypted, but the server cannot ask for a password", printable(path->native()));
  }
  return text;
}

std::string read_token(const Path& path) {
  if (!path) return "";
  std::string token = read_text(*path, kMaxTokenBytes);
  token.erase(token.find_last_not_of(" \t\r\n") + 1);
  token.erase(0, token.find_first_not_of(" \t\r\n"));
  if (token.empty() || std::ranges::any_of(token, [](char c) { return c <= ' ' || c > '~'; })) {
    refuse("{} must hold one token, of ASCII characters without spaces", printable(path->native()));
  }
  return token;
}

}  // namespace

Credentials::Credentials(const SecurityFiles& files)
    : certificate(read_pem(files.certificate, "CERTIFICATE")),
      key(read_pem(files.key, "PRIVATE KEY")),
      client_ca(read_pem(files.client_ca, "CERTIFICATE")),
      shard_ca(read_pem(files.shard_ca, "CERTIFICATE")),
      token(read_token(files.token)),
      shard_token(files.shard_token ? read_token(files.shard_token) : token) {
  if (certificate.empty() != key.empty()) refuse("--tls-cert and --tls-key go together");
  if (!client_ca.empty() && !has_tls()) refuse("--tls-client-ca needs --tls-cert and --tls-key");
}

void Credentials::authorize(std::string_view authorization) const {
  if (token.empty()) return;
  constexpr std::string_view kScheme = "Bearer ";
  if (!equal_ignoring_case(authorization.substr(0, kScheme.size()), kScheme)) {
    reject(Code::kUnauthenticated, "the server needs the header 'Authorization: Bearer TOKEN'");
  }
  const std::string_view given = authorization.substr(kScheme.size());
  if (given.size() == token.size() && CRYPTO_memcmp(given.data(), token.data(), token.size()) == 0)
    return;
  reject(Code::kUnauthenticated, "the token is wrong");
}

}  // namespace shardwright::server
