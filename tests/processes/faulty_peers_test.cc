// What a rank does about a malformed message, and about a call from within its own executor.

#include <cstddef>
#include <cstring>

#include "shardwright/comm/round.h"
#include "shardwright/sharding/collective/message.h"
#include "shardwright/tests/processes/small_model.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright {
namespace {

// Once armed, it overwrites four bytes of what one exchange receives from rank 0.
class CorruptingTransport final : public Transport {
 public:
  struct Damage {
    int exchange = 0;  // Of a request: 0 is its header, and 1 its ids.
    size_t offset = 0;
    int32_t value = 0;
  };

  explicit CorruptingTransport(std::shared_ptr<Transport> base) : base_(std::move(base)) {}

  int rank() const override { return base_->rank(); }
  int world_size() const override { return base_->world_size(); }
  void give_up() noexcept override { base_->give_up(); }
  void exchange(std::span<const Bytes> send, std::span<const MutableBytes> receive,
                Deadline deadline) override {
    base_->exchange(send, receive, deadline);
    if (!damage || damage->exchange-- != 0) return;
    const size_t start =
        damage->offset + (is_header ? receive[0].size() - sizeof(HeaderPayload) : 0);
    std::memcpy(receive[0].subspan(start).data(), &damage->value, sizeof damage->value);
  }

  std::optional<Damage> damage;
  bool is_header = false;  // Then the offset is within the payload at its end.

 private:
  const std::shared_ptr<Transport> base_;
};

TEST(FaultyPeers, AMalformedMessageIsAnErrorAndNeverAWrongAnswer) {
  constexpr size_t kQuestion = sizeof(MessageHead);
  const std::vector<CorruptingTransport::Damage> damages = {
      {0, 4, -1},   // The high half of the ids' size.
      {0, 12, -1},  // That of the outputs' size.
      {1, offsetof(MessageHead, bags), 1000},
      {1, offsetof(MessageHead, id_bytes), 2},
      {1, kQuestion + offsetof(Question, table), 4},
      {1, kQuestion + offsetof(Question, pooling), 77},
      {1, kQuestion + offsetof(Question, pooling), static_cast<int32_t>(Pooling::kMean)},
      {1, kQuestion + offsetof(Question, weighting), 77},
      {1, kQuestion + offsetof(Question, answer_at), 1},
      {1, kQuestion + offsetof(Question, bags), 1000}};
  for (const CorruptingTransport::Damage& damage : damages) {
    SCOPED_TRACE(testing::Message() << "offset " << damage.offset << ", value " << damage.value);
    run_ranks(Backend::kThreads, 3, [&](TestRank& me) {
      const auto transport = std::make_shared<CorruptingTransport>(me.transport());
      me.communicator =
          std::make_shared<Communicator>(Backends{transport}, std::chrono::seconds(5));
      const ShardedModel model = SmallModel(me).load();
      if (me.rank == 1) transport->damage = damage;
      transport->is_header = damage.exchange == 0;
      const std::string message = outage([&] { model.forward(SmallModel::batch({{1, 40, 80}})); });
      if (me.rank == 2) return;
      EXPECT_NE(message, "<no error>");
      EXPECT_MENTIONS(message, me.rank == 1 ? "the message from rank 0 is malformed" : "rank");
    });
  }
}

// As a work-stealing executor does, it runs other work on the thread that waits for it.
struct StealingExecutor final : Executor {
  int concurrency() const override { return 1; }
  void parallel_for(int64_t count, TaskRef task) override {
    if (other_work) std::exchange(other_work, nullptr)();
    for (int64_t index = 0; index < count; ++index) task(index);
  }

  std::function<void()> other_work;
};

TEST(FaultyPeers, ARequestFromWithinARequestIsRefusedAndDisturbsNoRank) {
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
