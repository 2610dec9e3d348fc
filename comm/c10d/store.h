#pragma once

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "shardwright/comm/roll_call.h"

namespace shardwright {

class C10dStore final : public KeyValueStore {
 public:
  explicit C10dStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }
  std::optional<std::string> get(const std::string& key) override {
    return store_->check({key}) ? std::optional(store_->get_to_str(key)) : std::nullopt;
  }
  int64_t increment(const std::string& key) override { return store_->add(key, 1); }

  c10::intrusive_ptr<c10d::Store> under(const std::string& prefix) const {
    return c10::make_intrusive<c10d::PrefixStore>(prefix, store_);
  }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace shardwright
