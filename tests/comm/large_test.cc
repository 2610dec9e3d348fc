#include <vector>

#include "shardwright/tests/support/test_group.h"

namespace shardwright {
namespace {

TEST(Large, APieceMayExceedTwoGibibytes) {
  for (const Backend backend : {Backend::kGloo, Backend::kSharedMemory})
    run_ranks(backend, 2, [](TestRank& me) {
      constexpr int64_t kCount = (int64_t{1} << 28) + 2;
      const Tensor piece = Tensor::vector(ScalarType::kInt64, kCount);
      int64_t* values = piece.view.as<int64_t>();
      for (int64_t i = 0; i < kCount; ++i) values[i] = me.rank == 0 ? i : -1;
      std::vector<TensorView> send(2);
      std::vector<MutableTensorView> receive(2);
      if (me.rank == 0) send[1] = piece.view;
      if (me.rank == 1) receive[0] = piece.view;
      me->all_to_all(send, receive);
      int64_t right = 0;
      while (right < kCount && values[right] == right) ++right;
      EXPECT_EQ(right, kCount);
    });
}

}  // namespace
}  // namespace shardwright
