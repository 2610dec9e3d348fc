// The emulated GPU must catch the slips that it is there for.

#include <gtest/gtest.h>

#include "shardwright/quant/cuda/scratch.h"
#include "shardwright/tests/cuda/kernel_checks.h"

namespace shardwright::cuda {
namespace {

class EmulatorDeathTest : public testing::Test {
 protected:
  void copy_words(const void* from, void* to, int64_t count) {
    stream->launch(CopyKernel{static_cast<const std::byte*>(from),
                              static_cast<std::byte*>(to),
                              count,
                              1,
                              8,
                              {1, 1},
                              {1, 1}});
    stream->synchronize();
  }

  const std::shared_ptr<Stream> stream = open_gpu(0).new_stream();
  Scratch scratch{*stream};
  int64_t* const words = scratch.upload(std::vector<int64_t>(100, 7));
};

TEST_F(EmulatorDeathTest, TheHostCannotReadAGpu) {
  stream->synchronize();
  EXPECT_DEATH(static_cast<void>(*static_cast<volatile int64_t*>(words)), "SEGV");
}

TEST_F(EmulatorDeathTest, AKernelCannotReadTheHostOrAnotherGpu) {
  const int64_t on_host = 1;
  EXPECT_DEATH(copy_words(&on_host, words, 1), "not its GPU's memory");
  EXPECT_DEATH(copy_words(open_gpu(1).allocate(8).get(), words, 1), "not its GPU's memory");
}

TEST_F(EmulatorDeathTest, AKernelCannotOverrunOrBeMisaligned) {
  EXPECT_DEATH(copy_words(words, scratch.array<int64_t>(99), 100), "use-after-poison");
  EXPECT_DEATH(copy_words(words, scratch.bytes(16) + 4, 1), "misaligned");
}

TEST_F(EmulatorDeathTest, ACopyBetweenGpusCannotNameAStreamsMemory) {
  const Memory theirs = open_gpu(1).allocate(8);
  EXPECT_THROW(stream->copy({1, theirs.get()}, {0, reinterpret_cast<std::byte*>(words)}, 8), Error);
}

TEST_F(EmulatorDeathTest, AMissingWaitShows) {
  const std::shared_ptr<Stream> other = open_gpu(0).new_stream();
  Scratch theirs(*other);
  EXPECT_DEATH(fetch(words, 1, theirs), "use-after-poison");

  other->wait_for(*stream);
  const int64_t eight = 8;
  other->upload(reinterpret_cast<std::byte*>(words), reinterpret_cast<const std::byte*>(&eight), 8);
  EXPECT_EQ(fetch(words, 1, scratch).front(), 7);
  stream->wait_for(*other);
  EXPECT_EQ(fetch(words, 1, scratch).front(), 8);
}

}  // namespace
}  // namespace shardwright::cuda
