#include "shardwright/sharding/spill/row_cache.h"

#include <cstring>
#include <deque>
#include <set>
#include <thread>

#include <gtest/gtest.h>

#include "shardwright/planner/skew.h"
#include "shardwright/tests/support/zipf.h"

namespace shardwright {
namespace {

// Of rows that are their own numbers.
class Cache {
 public:
  Cache(int64_t rows, int64_t slots)
      : table_{.num_embeddings = rows, .embedding_dim = 2, .data_type = DataType::kFp32},
        sizes_(table_, {.rows = rows, .columns = 2}, 4, Spill::kDisk),
        memory_(host_device().allocate(sizes_.bytes_for(slots))),
        cache_(memory_.get(), sizes_.layout(sizes_.bytes_for(slots)), {.rows = rows},
               sizeof(int64_t)) {}

  RowCache* operator->() { return &cache_; }
  RowCache& operator*() { return cache_; }

  // Returns the hits, and checks them as late as it may.
  int64_t look_up(const std::vector<int64_t>& rows) {
    const RowCache::Reader reader(cache_);
    std::vector<const std::byte*> addresses(rows.size());
    const int64_t absent = reader.find(view_of(rows), addresses.data());
    std::vector<RowCache::Miss> misses;
    for (size_t i = 0; i < rows.size(); ++i) {
      if (addresses[i] == nullptr)
        misses.push_back({rows[i], reinterpret_cast<const std::byte*>(&rows[i])});
    }
    cache_.admit(misses);
    for (size_t i = 0; i < rows.size(); ++i) {
      if (addresses[i] != nullptr && std::memcmp(addresses[i], &rows[i], sizeof(int64_t)) != 0)
        ADD_FAILURE() << "row " << rows[i];
    }
    return std::ssize(rows) - absent;
  }

 private:
  TableConfig table_;
  CacheSizes sizes_;
  Memory memory_;
  RowCache cache_;
};

// As Yang and others describe it (SOSP 2023), with a tenth for the small queue.
class S3Fifo {
 public:
  S3Fifo(int64_t rows, size_t slots) : slots_(slots), hits_(rows, -1), ghost_until_(rows) {}

  bool look_up(int64_t row) {
    if (hits_[row] >= 0) return hits_[row] = std::min(hits_[row] + 1, 3), true;
    while (small_.size() + main_.size() >= slots_) {
      const bool is_small = small_.size() >= slots_ / 10;
      std::deque<int64_t>& queue = is_small ? small_ : main_;
      const int64_t oldest = queue.front();
      queue.pop_front();
      if (--hits_[oldest] >= 0) main_.push_back(oldest);
      if (is_small && hits_[oldest] < 0) ghost_until_[oldest] = ++ghosts_ + slots_ * 9 / 10;
      if (is_small) hits_[oldest] = std::min(hits_[oldest], 0);
    }
    hits_[row] = 0;
    (ghost_until_[row] > ghosts_ ? main_ : small_).push_back(row);
    return false;
  }

 private:
  size_t slots_;
  std::vector<int> hits_;
  std::vector<size_t> ghost_until_;
  size_t ghosts_ = 0;
  std::deque<int64_t> small_;
  std::deque<int64_t> main_;
};

std::vector<int64_t> draw(const Zipf& zipf, int64_t count, Random& random) {
  std::vector<int64_t> rows(count);
  for (int64_t& row : rows) row = zipf.draw(random);
  return rows;
}

TEST(RowCache, NoTwoRowsHaveOnePlace) {
  Random random(1);
  for (const int64_t sets : {int64_t{2}, int64_t{3}, int64_t{64}, int64_t{1000}, int64_t{99'991},
                             CacheAddressing::kMostSets - 1, CacheAddressing::kMostSets}) {
    const CacheAddressing addressing(sets);
    const int64_t rows = sets * CacheAddressing::kMostRowsPerSet;
    std::set<int64_t> tried;
    for (int run = 0; run < 40; ++run) {
      const int64_t first =
          run == 0 ? rows - 1 : random.between(0, CacheAddressing::kMostRowsPerSet - 1) * sets;
      for (int64_t row = std::max<int64_t>(first - 100, 0); row < std::min(first + 100, rows);
           ++row)
        tried.insert(row);
      tried.insert(std::min(first + sets - 1, rows - 1));
    }
    std::set<std::pair<uint64_t, uint16_t>> places;
    for (const int64_t row : tried) {
      const auto [set, tag] = addressing.place_of(row);
      ASSERT_TRUE(set < addressing.sets() && tag != CacheSet::kEmpty && tag != CacheSet::kFilling);
      places.emplace(set, tag);
    }
    EXPECT_EQ(places.size(), tried.size()) << sets;
  }
}

TEST(RowCache, HoldsEvenlySpacedRows) {
  for (const int64_t step : {1, 16, 256, 1000}) {
    Cache cache(4'000'000, 4096);
    std::vector<int64_t> rows(2000);
    for (int64_t i = 0; i < std::ssize(rows); ++i) rows[i] = i * step;
    cache.look_up(rows);
    EXPECT_GT(cache.look_up(rows), 1980) << step;
  }
}

TEST(RowCache, HitsAsOftenAsS3FifoAndAsThePlannerExpects) {
  constexpr int64_t kRows = 60'000;
  for (const double exponent : {0.6, 0.8, 1.05, 1.2}) {
    for (const double share : {0.01, 0.05, 0.5}) {
      SCOPED_TRACE(testing::Message() << exponent << " " << share);
      const auto slots = static_cast<int64_t>(share * kRows);
      Cache cache(kRows, slots);
      S3Fifo rival(kRows, slots);
      const Zipf zipf(kRows, exponent);
      Random random(2);
      constexpr int kWarmBatches = 8000;
      constexpr int kCountedBatches = 2000;
      constexpr int kBatch = 50;
      double ours = 0;
      double theirs = 0;
      for (int batch = 0; batch < kWarmBatches + kCountedBatches; ++batch) {
        if (batch == kWarmBatches) ours = theirs = 0;
        const std::vector<int64_t> rows = draw(zipf, kBatch, random);
        ours += static_cast<double>(cache.look_up(rows)) / (kCountedBatches * kBatch);
        for (const int64_t row : rows)
          theirs += rival.look_up(row) ? 1.0 / (kCountedBatches * kBatch) : 0;
      }
      EXPECT_GT(ours, theirs - 0.005);
      EXPECT_NEAR(ours, expected_hit_rate(share, kRows, exponent), 0.03);
    }
  }
}

TEST(RowCache, AScanDoesNotPushOutRowsThatRecur) {
  Cache cache(1'000'000, 4000);
  Random random(3);
  const std::vector<int64_t> hot = draw(Zipf(1'000'000, 0), 2000, random);
  for (int i = 0; i < 3; ++i) cache.look_up(hot);
  for (int64_t row = 0; row < 40'000; ++row) cache.look_up({row});
  EXPECT_GT(cache.look_up(hot), 1950);
}

TEST(RowCache, ARowStaysWhileItIsRead) {
  Cache cache(1000, 32);
  const std::vector<int64_t> first = {7};
  cache.look_up(first);
  const RowCache::Reader reader(*cache);
  const std::byte* address = nullptr;
  ASSERT_EQ(reader.find(view_of(first), &address), 0);
  for (int64_t row = 0; row < 20'000; ++row) cache.look_up({100 + row / 10 % 900});
  EXPECT_EQ(std::memcmp(address, first.data(), sizeof(int64_t)), 0);
  EXPECT_EQ(cache.look_up(first), 0);
}

TEST(RowCache, ThreadsReadRightRowsWhileItEvictsShrinksAndGrows) {
  Cache cache(50'000, 3000);
  std::atomic<int64_t> hits = 0;
  std::vector<std::jthread> readers(3);
  for (size_t seed = 0; seed < readers.size(); ++seed) {
    readers[seed] = std::jthread([&, seed](const std::stop_token& stop) {
      Random random(seed);
      while (!stop.stop_requested()) hits += cache.look_up(draw(Zipf(50'000, 0.9), 100, random));
    });
  }
  for (int round = 0; round < 20; ++round) {
    const int64_t bytes = (round % 2 == 0 ? 2000 : 3000) * int64_t{sizeof(int64_t)};
    cache->give_up(bytes);
    EXPECT_EQ(cache->usable_bytes(), 3000 * sizeof(int64_t) - bytes);
    cache->give_up(-bytes);
    for (const int64_t enough = hits + 10'000; hits < enough;) std::this_thread::yield();
  }
}

}  // namespace
}  // namespace shardwright
