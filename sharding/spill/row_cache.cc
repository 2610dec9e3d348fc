#include "shardwright/sharding/spill/row_cache.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

#include <hwy/highway.h>

namespace shardwright {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Past this, rows are turned away until a slow reader has left.
constexpr size_t kMostArrivingBytes = size_t{8} << 20;

template <typename T>
T load(T& shared, std::memory_order order = std::memory_order_relaxed) {
  return std::atomic_ref(shared).load(order);
}

template <typename T>
void store(T& shared, T value, std::memory_order order = std::memory_order_relaxed) {
  std::atomic_ref(shared).store(value, order);
}

// The way that has the tag, if any has. Tags may change meanwhile, so the caller reads that one
// again, atomically.
[[gnu::no_sanitize("thread")]] inline int guess_way(const CacheSet& set, uint16_t tag) {
  const hn::FixedTag<uint16_t, kCacheWays / 2> halves;
  const hn::FixedTag<uint8_t, kCacheWays> ways;
  const auto wanted = hn::Set(halves, tag);
  const auto low = hn::Eq(hn::Load(halves, set.tags), wanted);
  const auto high = hn::Eq(hn::Load(halves, set.tags + kCacheWays / 2), wanted);
  const uint64_t found = hn::BitsFromMask(ways, hn::OrderedDemote2MasksTo(ways, halves, low, high));
  return std::countr_zero(found | 1U << (kCacheWays - 1));
}

}  // namespace

RowCache::RowCache(std::byte* memory, const CacheLayout& layout, const Block& shard,
                   int64_t stride_bytes)
    : sets_(reinterpret_cast<CacheSet*>(memory)),
      slots_(memory + layout.slots_offset),
      addressing_(layout.sets),
      slot_count_(layout.slots),
      first_row_(shard.row_offset),
      rows_(shard.rows),
      stride_bytes_(stride_bytes),
      usable_slots_(layout.slots),
      fork_handler_([this] { std::ranges::fill(readers_, 0); }) {
  std::uninitialized_fill_n(sets_, layout.sets, CacheSet{});
}

RowCache::Reader::Reader(RowCache& cache) : cache_(cache) {
  while (true) {
    epoch_ = cache.epoch_;
    ++cache.readers_[epoch_ % 2];
    if (cache.epoch_ == epoch_) return;
    cache.leave(epoch_);
  }
}

RowCache::Reader::~Reader() { cache_.leave(epoch_); }

void RowCache::leave(uint64_t epoch) {
  if (--readers_[epoch % 2] > 0 || !has_arrivals_) return;
  const std::lock_guard lock(mutex_);
  advance();
}

int64_t RowCache::Reader::find(const TensorView& rows, const std::byte** addresses) const {
  return rows.type == ScalarType::kInt64 ? cache_.find<int64_t>(rows, addresses)
                                         : cache_.find<int32_t>(rows, addresses);
}

// A group's sets are all asked for before the first is read, so that their cache misses overlap.
template <typename Id>
int64_t RowCache::find(const TensorView& rows, const std::byte** addresses) const {
  constexpr int64_t kGroup = 128;
  // Copies, because a store of a byte could change any member.
  const CacheAddressing addressing = addressing_;
  CacheSet* const sets = sets_;
  const std::byte* const slots = slots_;
  const uint64_t stride = stride_bytes_;
  const uint64_t first_row = first_row_;
  const uint64_t row_count = rows_;
  const int64_t step = rows.strides[0];

  int64_t absent = 0;
  std::array<uint32_t, kGroup> set_of;
  std::array<uint32_t, kGroup> tag_of;
  for (int64_t first = 0; first < rows.rows(); first += kGroup, addresses += kGroup) {
    const int64_t count = std::min(kGroup, rows.rows() - first);
    const Id* const ids = rows.as<Id>() + first * step;
    for (int64_t i = 0; i < count; ++i) {
      constexpr uint32_t kNoTag = 1 << 16;
      const uint64_t row = static_cast<uint64_t>(int64_t{ids[i * step]}) - first_row;
      const auto [set, tag] = addressing.place_of(row);
      set_of[i] = static_cast<uint32_t>(set);
      tag_of[i] = row < row_count ? tag : kNoTag;
      __builtin_prefetch(sets + set);
    }
    for (int64_t i = 0; i < count; ++i) {
      CacheSet& set = sets[set_of[i]];
      const int way = guess_way(set, static_cast<uint16_t>(tag_of[i]));
      if (load(set.tags[way], std::memory_order_acquire) != tag_of[i]) [[unlikely]] {
        addresses[i] = nullptr;
        ++absent;
        continue;
      }
      addresses[i] = slots + addressing.slot_of(set_of[i], way) * stride;
      if (const uint8_t hits = load(set.hits[way]); hits < CacheSet::kMostHits) {
        store<uint8_t>(set.hits[way], hits + 1);
      }
    }
  }
  return absent;
}

void RowCache::admit(std::span<const Miss> misses) {
  if (misses.empty()) return;
  const std::lock_guard lock(mutex_);
  for (const Miss& miss : misses)
    __builtin_prefetch(sets_ + addressing_.place_of(miss.row - first_row_).set);
  for (const Miss& miss : misses) {
    if (of_this_epoch_.rows.size() < kMostArrivingBytes) admit(miss);
  }
  advance();  // Or readers that overlap could keep this epoch going for ever.
}

void RowCache::admit(const Miss& miss) {
  const CacheAddressing::Place place = addressing_.place_of(miss.row - first_row_);
  CacheSet& set = sets_[place.set];
  if (std::ranges::count(set.tags, place.tag) > 0) return;  // Another thread read it too.
  const bool recurred = set.note_miss(place.tag, addressing_.tag_bits(rows_)) || miss.recurred;

  CacheSet copy{};  // Readers add to the hits meanwhile. Losing one does no harm.
  std::ranges::copy(set.tags, copy.tags);
  for (int way = 0; way < kCacheWays; ++way) copy.hits[way] = load(set.hits[way]);
  const int way = copy.choose_way(addressing_.ways_of(place.set, usable_slots_), recurred);
  if (way < 0) return;
  Arrivals& arrivals = of_this_epoch_;
  arrivals.rows.resize((arrivals.entries.size() + 1) * stride_bytes_);
  std::memcpy(&arrivals.rows[arrivals.entries.size() * stride_bytes_], miss.bytes, stride_bytes_);
  arrivals.entries.push_back({place, way});
  has_arrivals_ = true;

  copy.start_hits(way, recurred);
  for (int other = 0; other < kCacheWays; ++other) store(set.hits[other], copy.hits[other]);
  store(set.tags[way], CacheSet::kFilling);
}

void RowCache::advance() {
  while (has_arrivals_ && readers_[(epoch_ + 1) % 2] == 0) {
    publish(of_last_epoch_);
    std::swap(of_last_epoch_, of_this_epoch_);
    ++epoch_;
    has_arrivals_ = !of_last_epoch_.entries.empty();
  }
}

void RowCache::publish(Arrivals& arrivals) {
  const std::byte* row = arrivals.rows.data();
  for (const auto& [place, way] : arrivals.entries) {
    CacheSet& set = sets_[place.set];
    const bool is_wanted = way < addressing_.ways_of(place.set, usable_slots_) &&
                           std::ranges::count(set.tags, place.tag) == 0;
    if (is_wanted) std::memcpy(slot_at(place.set, way), row, stride_bytes_);
    store(set.tags[way], is_wanted ? place.tag : CacheSet::kEmpty, std::memory_order_release);
    row += stride_bytes_;
  }
  arrivals = {};
}

void RowCache::overwrite(int64_t row, const std::byte* bytes) {
  const std::lock_guard lock(mutex_);
  advance();
  const auto [set, tag] = addressing_.place_of(row - first_row_);
  const int way = guess_way(sets_[set], tag);
  if (sets_[set].tags[way] == tag) std::memcpy(slot_at(set, way), bytes, stride_bytes_);
}

int64_t RowCache::usable_bytes() const {
  const std::lock_guard lock(mutex_);
  return usable_slots_ * stride_bytes_;
}

void RowCache::wait_for_readers() {
  std::unique_lock lock(mutex_);
  for (const uint64_t later = epoch_ + 2; epoch_ < later;) {
    has_arrivals_ = true;
    advance();
    if (epoch_ >= later) return;
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    lock.lock();
  }
}

void RowCache::give_up(int64_t bytes) {
  std::unique_lock lock(mutex_);
  given_up_bytes_ += bytes;
  const int64_t kept = std::max<int64_t>(slot_count_ - ceil_div(given_up_bytes_, stride_bytes_), 0);
  const int64_t before = std::exchange(usable_slots_, kept);
  if (kept >= before) return;
  for (int64_t slot = kept; slot < before; ++slot) {
    uint16_t& tag = sets_[slot % addressing_.sets()].tags[slot / addressing_.sets()];
    if (tag != CacheSet::kFilling) store(tag, CacheSet::kEmpty);
  }
  lock.unlock();
  wait_for_readers();

  lock.lock();
  const auto page = static_cast<uintptr_t>(getpagesize());
  std::byte* begin = slots_ + usable_slots_ * stride_bytes_;
  begin += -reinterpret_cast<uintptr_t>(begin) % page;
  std::byte* end = slots_ + slot_count_ * stride_bytes_;
  end -= reinterpret_cast<uintptr_t>(end) % page;
  if (begin < end) madvise(begin, end - begin, MADV_DONTNEED);
}

}  // namespace shardwright
