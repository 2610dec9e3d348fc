#include <sys/mman.h>

#include <algorithm>

#include "bench/spill/contender.h"
#include "shardwright/core/error.h"
#include "shardwright/formats/safetensors.h"

namespace shardwright::bench {
namespace {

constexpr int64_t kPageBytes = 4096;

class Mapping final : public Contender {
 public:
  Mapping(const Setup& setup, bool will_need)
      : setup_(setup),
        will_need_(will_need),
        weight_(SafetensorsFile(setup.checkpoint).find_in_file(kWeightName).value()),
        stride_(checkpoint_row_bytes(setup.table.type(), setup.table.embedding_dim)) {
    const int64_t bytes = weight_.file->size_bytes();
    void* const mapped = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, weight_.file->descriptor(), 0);
    if (mapped == MAP_FAILED) fail_with_errno("map", setup.checkpoint);
    file_ = static_cast<std::byte*>(mapped);
    madvise(file_, bytes, MADV_RANDOM);
  }

  void look_up(const std::vector<int64_t>& ids, std::span<float> out) override {
    rows_.clear();
    for (const int64_t id : ids) rows_.push_back(file_ + weight_.offset + id * stride_);
    if (will_need_) advise();
    pool(setup_, rows_, out);
  }

 private:
  // Once for each run of neighbouring pages.
  void advise() {
    pages_.clear();
    for (const std::byte* row : rows_)
      pages_.insert(pages_.end(),
                    {(row - file_) / kPageBytes, (row - file_ + stride_ - 1) / kPageBytes});
    std::ranges::sort(pages_);
    for (size_t first = 0, last = 0; first < pages_.size(); first = ++last) {
      while (last + 1 < pages_.size() && pages_[last + 1] <= pages_[last] + 1) ++last;
      madvise(file_ + pages_[first] * kPageBytes, (pages_[last] - pages_[first] + 1) * kPageBytes,
              MADV_WILLNEED);
    }
  }

  const Setup setup_;
  const bool will_need_;
  const TensorInFile weight_;
  const int64_t stride_;
  std::byte* file_ = nullptr;
  std::vector<const std::byte*> rows_;
  std::vector<int64_t> pages_;
};

}  // namespace

std::unique_ptr<Contender> make_mapping(const Setup& setup, bool will_need) {
  return std::make_unique<Mapping>(setup, will_need);
}

}  // namespace shardwright::bench
