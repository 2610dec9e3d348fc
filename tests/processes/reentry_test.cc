#include <functional>
#include <utility>

#include "shardwright/tests/processes/small_model.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright {
namespace {

// As a work-stealing executor does, it runs other work on the thread that waits for it.
struct StealingExecutor final : Executor {
  int concurrency() const override { return 1; }
  void parallel_for(int64_t count, TaskRef task) override {
    if (other_work) std::exchange(other_work, nullptr)();
    for (int64_t index = 0; index < count; ++index) task(index);
  }

  std::function<void()> other_work;
};

TEST(Reentry, ARequestFromWithinARequestIsRefusedAndDisturbsNoRank) {
  run_ranks(Backend::kThreads, 3, [](TestRank& me) {
    const auto executor = std::make_shared<StealingExecutor>();
    SmallModel small(me);
    small.options.runtime.executor = executor;
    const ShardedModel model = small.load();
    const Batch batch = SmallModel::batch({{1, 40, 80}});
    std::string message;
    executor->other_work = [&] { message = refusal([&] { model.forward(batch); }); };
    small.expect_right(model, batch);
    EXPECT_MENTIONS(message, "from within another call");
  });
}

}  // namespace
}  // namespace shardwright
