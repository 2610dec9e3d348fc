// One suite for every back end.

#include <numeric>
#include <thread>
#include <vector>

#include "shardwright/comm/round.h"
#include "shardwright/comm/together.h"
#include "shardwright/core/half.h"
#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"
#include "shardwright/tests/support/test_group.h"

namespace shardwright {
namespace {

using Values = std::vector<int64_t>;
using std::chrono::milliseconds;

// first, first + 1, ...
Values counting(int64_t first, int64_t count) {
  Values values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

template <typename T>
MutableTensorView writable(std::vector<T>& values, ScalarType type = kScalarTypeOf<T>) {
  return MutableTensorView::vector(reinterpret_cast<std::byte*>(values.data()), type,
                                   std::ssize(values));
}

MutableTensorView matrix(Values& values, int64_t columns) {
  return MutableTensorView::matrix(writable(values).data, ScalarType::kInt64,
                                   std::ssize(values) / columns, columns);
}

MutableTensorView transposed(MutableTensorView view) {
  std::swap(view.sizes[0], view.sizes[1]);
  std::swap(view.strides[0], view.strides[1]);
  return view;
}

template <typename View>
std::vector<View> views_of(std::vector<Values>& pieces) {
  std::vector<View> views;
  views.reserve(pieces.size());
  for (Values& piece : pieces) views.push_back(writable(piece));
  return views;
}

// Notes what a back end is handed. It can claim that the memory is a GPU's.
class Spy final : public Transport {
 public:
  Spy(std::shared_ptr<Transport> inner, DeviceId device)
      : inner_(std::move(inner)), device_(device) {}

  int rank() const override { return inner_->rank(); }
  int world_size() const override { return inner_->world_size(); }
  DeviceId device() const override { return device_; }
  void exchange(std::span<const Bytes> send, std::span<const MutableBytes> receive,
                Deadline deadline) override {
    ++exchanges;
    last_send.assign(send.begin(), send.end());
    last_receive.assign(receive.begin(), receive.end());
    inner_->exchange(send, receive, deadline);
  }
  void copy(const TensorView& from, const MutableTensorView& to) override {
    ++copies;
    inner_->copy(from, to);
  }

  int exchanges = 0;
  int copies = 0;
  std::vector<Bytes> last_send;
  std::vector<MutableBytes> last_receive;

 private:
  std::shared_ptr<Transport> inner_;
  DeviceId device_;
};

constexpr DeviceId kGpu{DeviceType::kCuda, 0};

MutableTensorView on(DeviceId device, MutableTensorView view) {
  view.device = device;
  return view;
}

ON_EACH_BACKEND(Collectives);

TEST_P(Collectives, AllToAllMovesUnevenAndEmptyPieces) {
  for (const int world_size : {1, 2, 4}) {
    run(world_size, [](TestRank& me) {
      // Some are larger than any socket's buffer.
      const auto piece = [](int from, int to) {
        return counting(1'000'000 * (10 * from + to),
                        (from + 2 * to) % 3 * (from == 1 ? 300'000 : 5) + (from == to));
      };
      std::vector<Values> send;
      std::vector<Values> receive;
      for (int peer = 0; peer < me.world_size; ++peer) {
        send.push_back(piece(me.rank, peer));
        receive.emplace_back(piece(peer, me.rank).size(), -1);
      }
      me->all_to_all(views_of<TensorView>(send), views_of<MutableTensorView>(receive));
      for (int peer = 0; peer < me.world_size; ++peer)
        EXPECT_TRUE(receive[peer] == piece(peer, me.rank));
    });
  }
}

TEST_P(Collectives, ScatterIsUnevenFromAnySourceAndShowsNoPadding) {
  run(3, [](TestRank& me) {
    for (int source = 0; source < 3; ++source) {
      std::vector<Values> pieces = {counting(10, 4), {}, counting(30 + source, 1)};
      Values buffer(pieces[me.rank].size() + 2, -1);
      Values expected = pieces[me.rank];
      expected.insert(expected.end(), {-1, -1});
      if (me.rank != source) pieces.clear();
      me->scatter(views_of<TensorView>(pieces),
                  writable(buffer).slice_rows(0, std::ssize(buffer) - 2), source);
      EXPECT_EQ(buffer, expected);
    }
  });
}

TEST_P(Collectives, BroadcastAndUnevenAllGather) {
  run(3, [](TestRank& me) {
    Values values = counting(10 * me.rank, 3);
    me->broadcast(writable(values), 2);
    EXPECT_EQ(values, counting(20, 3));

    const Values own = counting(10 * me.rank, me.rank);
    std::vector<Values> all = {{}, {-1}, {-1, -1}};
    me->all_gather(view_of(own), views_of<MutableTensorView>(all));
    EXPECT_EQ(all, (std::vector<Values>{{}, {10}, {20, 21}}));
  });
}

TEST_P(Collectives, EachTakesMatricesOfNoRowsFromAllRanks) {
  run(3, [](TestRank& me) {
    const auto none = MutableTensorView::matrix(nullptr, ScalarType::kInt64, 0, 4);
    const std::vector<TensorView> send(3, none);
    const std::vector<MutableTensorView> receive(3, none);
    me->all_gather(none, receive);
    me->all_to_all(send, receive);
    me->scatter(send, none, 1);
    me->broadcast(none, 2);
    me->all_reduce(none);
    Values values = {me.rank};
    me->all_reduce(writable(values));
    EXPECT_EQ(values, Values{3});
  });
}

TEST_P(Collectives, AllReduceSumsEveryTypeAtAnyLength) {
  run(3, [](TestRank& me) {
    for (const int64_t length : {0, 1, 2, 1001}) {
      Values values = counting(me.rank, length);
      me->all_reduce(writable(values));
      for (int64_t i = 0; i < length; ++i) ASSERT_EQ(values[i], 3 * i + 3);
    }
    const auto half = static_cast<float>(me.rank) + 0.5F;
    std::vector<int32_t> int32 = {-me.rank};
    std::vector<float> fp32 = {half};
    std::vector<double> fp64 = {half};
    std::vector<uint16_t> fp16 = {float_to_fp16(half)};
    std::vector<uint16_t> bf16 = {float_to_bf16(half)};
    for (const auto& view :
         {writable(int32), writable(fp32), writable(fp64, ScalarType::kFloat64),
          writable(fp16, ScalarType::kFloat16), writable(bf16, ScalarType::kBFloat16)}) {
      me->all_reduce(view);
    }
    EXPECT_EQ(int32[0], -3);
    for (const double sum : {double{fp32[0]}, fp64[0], double{fp16_to_float(fp16[0])},
                             double{bf16_to_float(bf16[0])}}) {
      EXPECT_EQ(sum, 4.5);
    }
  });
}

TEST_P(Collectives, AllReduceOfAColumnLeavesTheOthersAlone) {
  run(2, [](TestRank& me) {
    Values values = counting(0, 6);
    me->all_reduce(matrix(values, 3).slice_columns(1, 1));
    EXPECT_EQ(values, (Values{0, 2, 2, 3, 8, 5}));

    values = me.rank == 0 ? Values{1, 2, 3, 4} : Values{10, 20, 30, 40};
    me->all_reduce(me.rank == 0 ? matrix(values, 2) : transposed(matrix(values, 2)));
    EXPECT_EQ(values, (me.rank == 0 ? Values{11, 32, 23, 44} : Values{11, 23, 32, 44}));
  });
}

TEST_P(Collectives, EveryCollectivePacksStridedViewsAndWritesThemBack) {
  run(2, [](TestRank& me) {
    Values in = counting(10 * me.rank, 4);
    Values out(6, -1);
    const auto column = [](Values& values, int64_t c) {
      return matrix(values, std::ssize(values) / 2).slice_columns(c, 1);
    };
    const std::vector<TensorView> send = {column(in, 0), column(in, 1)};
    const std::vector<MutableTensorView> receive = {column(out, 0), column(out, 2)};
    const int64_t r = me.rank;

    me->all_to_all(send, receive);
    EXPECT_EQ(out, (Values{r, -1, 10 + r, 2 + r, -1, 12 + r}));
    me->all_gather(send[0], receive);
    EXPECT_EQ(out, (Values{0, -1, 10, 2, -1, 12}));
    me->scatter(send, column(out, 1), 1);
    EXPECT_EQ(out, (Values{0, 10 + r, 10, 2, 12 + r, 12}));
    me->broadcast(r == 0 ? matrix(in, 2) : transposed(matrix(in, 2)), 0);
    EXPECT_EQ(in, (r == 0 ? Values{0, 1, 2, 3} : Values{0, 2, 1, 3}));
  });
}

TEST_P(Collectives, InputsMayLieWhereOutputsGo) {
  run(3, [](TestRank& me) {
    std::vector<Values> pieces(3);
    for (int peer = 0; peer < 3; ++peer) {
      pieces[peer] = counting(1'000'000 * (10 * me.rank + peer), 200'000);
    }
    me->all_to_all(views_of<TensorView>(pieces), views_of<MutableTensorView>(pieces));
    for (int peer = 0; peer < 3; ++peer) {
      EXPECT_TRUE(pieces[peer] == counting(1'000'000 * (10 * peer + me.rank), 200'000));
    }
  });
}

TEST_P(Collectives, ContiguousDataIsNotCopied) {
  run(2, [](TestRank& me) {
    const auto spy = std::make_shared<Spy>(me.transport(), DeviceId{});
    Communicator group({spy});
    std::vector<Values> send = {{1, 2}, {3, 4}};
    std::vector<Values> receive = send;
    group.all_to_all(views_of<TensorView>(send), views_of<MutableTensorView>(receive));
    for (int peer = 0; peer < 2; ++peer) {
      EXPECT_EQ(spy->last_send[peer].data(), writable(send[peer]).data);
      EXPECT_EQ(spy->last_receive[peer].data(), writable(receive[peer]).data);
    }
    group.broadcast(writable(send[0]), 1);
    group.all_reduce(writable(send[0]));
    group.all_gather(writable(receive[me.rank]), views_of<MutableTensorView>(receive));
    EXPECT_EQ(spy->copies, 0);
  });
}

TEST_P(Collectives, TheBuffersDevicePicksTheBackEnd) {
  run(2, [](TestRank& me) {
    const auto cpu = std::make_shared<Spy>(me.transport(), DeviceId{});
    const auto cuda = std::make_shared<Spy>(me.transport(), kGpu);
    Communicator both({cpu, cuda});
    Values values = {me.rank};
    both.broadcast(writable(values), 1);
    EXPECT_EQ(std::pair(cpu->exchanges, cuda->exchanges), std::pair(2, 0));
    both.broadcast(on(kGpu, writable(values)), 1);  // Its header still travels on the host.
    EXPECT_EQ(std::pair(cpu->exchanges, cuda->exchanges), std::pair(3, 1));

    std::vector<Values> all = {{0}, {0}};
    EXPECT_MENTIONS(refusal([&] {
                      both.all_gather(on(kGpu, writable(values)), views_of<MutableTensorView>(all));
                    }),
                    "buffers lie on cuda:0 and on cpu");
    EXPECT_MENTIONS(refusal([&] { both.all_reduce(on({DeviceType::kCuda, 1}, writable(values))); }),
                    "lies on cuda:1, but this rank's back end is on cuda:0");
    EXPECT_MENTIONS(
        refusal([&] { both.broadcast(on(me.rank == 0 ? kGpu : DeviceId{}, writable(values)), 0); }),
        "sends int64 [1] on cuda to rank 1, which expects int64 [1] on cpu");
    EXPECT_MENTIONS(
        refusal([&] { me->all_reduce(on(kGpu, writable(values))); }),
        "all_reduce: a buffer lies on cuda, but this group has a back end only for cpu");

    Communicator gpu_only({nullptr, cuda});
    gpu_only.all_reduce(on(kGpu, writable(values)));
    EXPECT_EQ(values, Values{2});
    EXPECT_MENTIONS(refusal([&] { gpu_only.all_reduce(writable(values)); }), "only for cuda");
  });
}

TEST_P(Collectives, AllRanksHearOfSizesThatDisagreeAndCarryOn) {
  run(3, [](TestRank& me) {
    std::vector<Values> send(3, Values{1, 2});
    std::vector<Values> receive(3, Values{-1, -1});
    if (me.rank == 2) receive[1].push_back(-1);
    const std::vector<Values> before = receive;
    EXPECT_MENTIONS(
        refusal([&] {
          me->all_to_all(views_of<TensorView>(send), views_of<MutableTensorView>(receive));
        }),
        "all_to_all: rank 1 sends int64 [2] on cpu to rank 2, which expects int64 [3] on cpu");
    EXPECT_MENTIONS(
        refusal([&] { me->all_gather(view_of(send[0]), views_of<MutableTensorView>(receive)); }),
        "all_gather: rank 1 sends");
    EXPECT_MENTIONS(
        refusal([&] { me->scatter(views_of<TensorView>(send), writable(receive[1]), 0); }),
        "scatter: rank 0 sends");
    EXPECT_MENTIONS(refusal([&] { me->broadcast(writable(receive[1]), 2); }),
                    "broadcast: rank 2 sends");
    EXPECT_MENTIONS(refusal([&] { me->all_reduce(writable(receive[1])); }), "int64 [3] on cpu");
    EXPECT_EQ(receive, before);
    me->all_reduce(writable(send[0]));
    EXPECT_EQ(send[0], (Values{3, 6}));
  });
}

TEST_P(Collectives, OneRanksMistakeIsReportedOnAll) {
  run(3, [](TestRank& me) {
    Values values = {1, 2};
    std::vector<Values> all(me.rank == 1 ? 2 : 3, values);
    EXPECT_MENTIONS(
        refusal([&] { me->all_gather(view_of(values), views_of<MutableTensorView>(all)); }),
        "there are 2 pieces to receive, but the group has 3 ranks");
    EXPECT_MENTIONS(refusal([&] { me->broadcast(writable(values), me.rank == 2 ? 3 : 0); }),
                    "the source is rank 3, but the ranks are 0 to 2");
    EXPECT_MENTIONS(refusal([&] { me->broadcast(writable(values), me.rank); }), "as the source");
    MutableTensorView expanded = writable(values);
    expanded.strides[0] = me.rank == 0 ? 0 : 1;
    EXPECT_MENTIONS(refusal([&] { me->all_reduce(expanded); }), "overlaps itself");
    EXPECT_MENTIONS(
        refusal([&] { me->all_gather(view_of(all[0]), std::vector(3, writable(values))); }),
        "two output buffers overlap");
    const std::string mixed =
        refusal([&] { me.rank == 1 ? me->barrier() : me->all_reduce(writable(values)); });
    EXPECT_MENTIONS(mixed, "rank 1 called barrier");
    EXPECT_MENTIONS(mixed, "called all_reduce");
    me->barrier();
  });
}

TEST_P(Collectives, WorkDoneTogetherMayOutlastTheTimeout) {
  run(2, [](TestRank& me) {
    me.set_timeout(milliseconds(1000));
    together(*me.communicator, "load", [&](const GiveUpCheck&) {
      if (me.rank == 1) std::this_thread::sleep_for(milliseconds(1500));
    });
    const std::string message = refusal([&] {
      together(*me.communicator, "load", [&](const GiveUpCheck& check) {
        if (me.rank == 1) refuse("no such file");
        for (;; std::this_thread::sleep_for(milliseconds(5))) check();
      });
    });
    EXPECT_EQ(message, me.rank == 1 ? "no such file" : "rank 1: no such file");
    EXPECT_EQ(Round(*me.communicator, "names").gather_text(std::string(me.rank, 'x')),
              (std::vector<std::string>{"", "x"}));
  });
}

}  // namespace
}  // namespace shardwright
