#include "shardwright/quant/cuda/tuning.h"

#include <gtest/gtest.h>

#include "shardwright/tests/support/errors.h"
#include "shardwright/tests/support/mentions.h"

namespace shardwright::cuda {
namespace {

TEST(Tuning, ReadsEveryField) {
  const Tuning read = parse_tuning(
      "kernel=long_bags,block_threads=256,rows_in_flight=2,small_call_bags=0,long_bag_ids=7,"
      "ids_per_block=9,granule_bytes=128");
  EXPECT_EQ(read.kernel, LookupKind::kLongBags);
  EXPECT_EQ((std::vector{read.shape.threads, read.shape.rows_in_flight, read.small_call_bags,
                         read.long_bag_ids, read.ids_per_block, read.granule_bytes}),
            (std::vector{256, 2, 0, 7, 9, 128}));
  EXPECT_FALSE(parse_tuning("").kernel);
}

TEST(Tuning, RefusesWhatNoKernelIsCompiledFor) {
  const auto refused = [](const char* text) { return refusal([&] { parse_tuning(text); }); };
  EXPECT_MENTIONS(refused("rows_in_flight=3"), "rows_in_flight is '3', but must be 2 or 4");
  EXPECT_MENTIONS(refused("small_call_bags=65536"), "from 0 to 65535");
  EXPECT_MENTIONS(refused("small_call_bags=4,096"), "there is no '096'");
  EXPECT_MENTIONS(refused("kernel"), "must be one of general, plain_bags");
}

}  // namespace
}  // namespace shardwright::cuda
