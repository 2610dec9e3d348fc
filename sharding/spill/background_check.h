// Checks mapped rows as loading would have, while they are already being served.

#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardwright/core/fork.h"
#include "shardwright/quant/table_reader.h"

namespace shardwright {

class BackgroundCheck {
 public:
  // The rows of one shard. Any thread may call.
  class Rows {
   public:
    // `reader` is detached, and `model` is its model.
    Rows(TableReader reader, std::shared_ptr<const Model> model, int64_t first_row, int64_t rows);

    int64_t unchecked_bytes() const;
    // Throws what the check has found, if anything.
    void require_sound() const;

   private:
    friend BackgroundCheck;
    // Returns false if no more is to be done.
    bool check_next_chunk();

    const std::shared_ptr<const Model> model_;
    const TableReader reader_;
    std::atomic<int64_t> next_row_;
    const int64_t end_row_;
    std::string fault_;
    std::atomic<bool> has_fault_ = false;
  };

  // Shards that are small enough are checked here, and a fault in one is thrown. The rest is left
  // to a thread, which ends soon after this is destroyed.
  explicit BackgroundCheck(std::vector<std::shared_ptr<Rows>> shards);
  BackgroundCheck(const BackgroundCheck&) = delete;
  BackgroundCheck& operator=(const BackgroundCheck&) = delete;
  ~BackgroundCheck() { *is_stopped_ = true; }

  // A forked child lacks the thread, and starts its own at the first call of this.
  void keep_running();

 private:
  std::vector<std::shared_ptr<Rows>> shards_;
  const std::shared_ptr<std::atomic<bool>> is_stopped_ = std::make_shared<std::atomic<bool>>();
  std::atomic<bool> has_thread_ = false;
  const ForkHandler fork_handler_{[this] { has_thread_ = false; }};
};

}  // namespace shardwright
