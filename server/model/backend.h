// Where a server's requests find their version.

#pragma once

#include <functional>
#include <memory>

#include "shardwright/server/model/repository.h"

namespace shardwright::server {

// Any thread may call.
class Backend {
 public:
  virtual ~Backend() = default;

  // The version that a request would get now. Throws, saying why, if there is none.
  virtual std::shared_ptr<const ModelVersion> serving() const = 0;

  // How many of its update files that request would see.
  virtual int64_t serving_updates() const { return serving()->updates(); }

  // Calls `body` with a version and the lookups in one state of it. If that state goes away
  // meanwhile, the lookups throw something that is no Error, and `body` is called again.
  using Body = std::function<void(const ModelVersion&, const LookUp&)>;
  virtual void run(Clock::time_point deadline, const Body& body) = 0;

  virtual void report(Scrape& /*scrape*/) const {}
};

// For a process that asks no other.
class LocalBackend final : public Backend {
 public:
  explicit LocalBackend(const Repository& repository) : repository_(repository) {}

  std::shared_ptr<const ModelVersion> serving() const override {
    const std::vector<HeldVersion> held = repository_.held();
    if (held.empty()) reject(Code::kUnavailable, "the model is still loading");
    return held.front().version;
  }

  void run(Clock::time_point /*deadline*/, const Body& body) override {
    const std::shared_ptr<const ModelVersion> version = serving();
    version->with_tables(nullptr, [&](const LookUp& look_up) { body(*version, look_up); });
  }

 private:
  const Repository& repository_;
};

}  // namespace shardwright::server
