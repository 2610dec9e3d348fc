// Wrapped names, ties, interrupts and forks.

#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include <gtest/gtest.h>

#include "shardwright/core/fork.h"
#include "shardwright/core/interrupt.h"
#include "shardwright/core/ties.h"
#include "shardwright/core/wrapped_names.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright {
namespace {

using Names = std::vector<std::string>;

TEST(WrappedNames, WrappersGoFromAnywhereButATablesOwnNameStays) {
  EXPECT_EQ(
      without_wrappers("module._orig_mod.ebc._fsdp_wrapped_module.embedding_bags.model.weight"),
      "ebc.embedding_bags.model.weight");
  EXPECT_EQ(without_wrappers("model._orig_mod.ebc", Wrappers::kCertain), "model.ebc");
  EXPECT_EQ(without_wrappers("_orig_mod"), "");
  EXPECT_EQ(without_wrappers("my_module.models"), "my_module.models");
}

TEST(WrappedNames, AnExactNameWinsAndADoubtIsRefused) {
  EXPECT_TRUE(match_wrapped_names(Names{"ebc"}, Names{"ebc", "model.ebc"}).empty());
  EXPECT_TRUE(match_wrapped_names(Names{"ebc", "model.ebc"}, Names{"model.ebc"}).empty());
  EXPECT_EQ(match_wrapped_names(Names{"ebc"}, Names{"module.ebc"}).at("ebc"), "module.ebc");
  EXPECT_MENTIONS(
      refusal([] { match_wrapped_names(Names{"ebc"}, Names{"module.ebc", "model.ebc"}); }),
      "'ebc' could be 'module.ebc' or 'model.ebc'");
}

TEST(Ties, MustNameAnEarlierUntiedTableOfTheSameForm) {
  const auto message = [](TableConfig third) {
    return refusal([&] {
      complete_model(
          {{{.tables = {{"a", 5, 4},
                        {.name = "b", .num_embeddings = 5, .embedding_dim = 4, .tied_to = "ebc/a"},
                        third}}}});
    });
  };
  const auto tied = [](std::string owner, int64_t rows) {
    return TableConfig{
        .name = "c", .num_embeddings = rows, .embedding_dim = 4, .tied_to = std::move(owner)};
  };
  EXPECT_EQ(message(tied("ebc/a", 5)), "<not refused>");
  EXPECT_MENTIONS(message(tied("ebc/a", 6)), "is 6 x 4 INT8, but it is tied to table 'a'");
  EXPECT_MENTIONS(message(tied("ebc/b", 5)), "itself tied to 'ebc/a'");
  EXPECT_MENTIONS(message(tied("ebc/c", 5)), "of an earlier table");
}

TEST(Interrupts, ReachOnlyTheWorkOfTheirScope) {
  Interrupt interrupt;
  interrupt.request();
  {
    const Interrupt::Scope scope(interrupt);
    EXPECT_MENTIONS(outage(check_interrupt), "interrupted");
    std::thread([handed_on = until_interrupted()] {
      EXPECT_EQ(outage(check_interrupt), "<no error>");
      EXPECT_MENTIONS(outage([&] { handed_on(0, 1); }), "interrupted");
    }).join();
  }
  EXPECT_EQ(outage(check_interrupt), "<no error>");
}

TEST(Fork, AChildFindsAMutexFreeAndItsStateWhole) {
  ForkSafeMutex mutex;
  bool is_whole = true;
  bool is_child = false;
  const ForkHandler handler([&] { is_child = true; });
  const std::jthread busy([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(50))) {
      const std::lock_guard lock(mutex);
      is_whole = false;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      is_whole = true;
    }
  });
  for (int i = 0; i < 30; ++i) {
    const pid_t child = fork();
    if (child == 0) _exit(mutex.try_lock() && is_whole && is_child ? 0 : 1);
    int status = -1;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, 0);
  }
  EXPECT_FALSE(is_child);
}

}  // namespace
}  // namespace shardwright
