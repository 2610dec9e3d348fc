// RocksDB through its C API, from the library at $ROCKSDB_LIBRARY, so that no build needs it.

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>

#include <fmt/format.h>

#include "bench/spill/contender.h"
#include "shardwright/core/error.h"
#include "shardwright/core/executor.h"
#include "shardwright/formats/safetensors.h"
#include "shardwright/quant/cpu/pool_rows.h"

namespace shardwright::bench {
namespace {

// rocksdb_<name>, whose handles all pass as void*.
template <typename Signature>
Signature* function(const std::string& name) {
  static void* const library = dlopen(std::getenv("ROCKSDB_LIBRARY"), RTLD_NOW);
  void* const found = library == nullptr ? nullptr : dlsym(library, ("rocksdb_" + name).c_str());
  if (found == nullptr) refuse("cannot find rocksdb_{}: {}", name, dlerror());
  return reinterpret_cast<Signature*>(found);
}

template <typename Result = void*, typename... Arguments>
Result call(const std::string& name, Arguments... arguments) {
  return function<Result(Arguments...)>(name)(arguments...);
}

// Stands for a call's last argument, and throws if that reports an error.
struct Checked {
  char* message = nullptr;

  void check() const {
    if (message != nullptr) refuse("RocksDB: {}", message);
  }
};

// Blocks of one page, no compression, and reads that bypass the page cache. A row cache holds
// far more of the rows than a block cache. RocksDB takes more memory than it counts, so the two get
// three quarters of the budget: with all of it, the process outgrew its cap.
void* make_options(const Setup& setup) {
  const std::string text = fmt::format(
      "create_if_missing=true;compression=kNoCompression;use_direct_reads=true;max_open_files=-1;"
      "block_based_table_factory={{block_size=4096;block_align=true;block_cache={}}}",
      setup.budget_bytes / 8);
  void* const options = call("options_create");
  Checked status;
  call<void>("get_options_from_string", call("options_create"), text.c_str(), options,
             &status.message);
  status.check();
  call<void>("options_set_row_cache", options,
             call("cache_create_lru", static_cast<size_t>(setup.budget_bytes / 8 * 5)));
  return options;
}

std::string folder_of(const Setup& setup) { return setup.checkpoint.native() + ".rocksdb"; }

// Big-endian, so that keys sort as ids do.
uint64_t key_of(int64_t id) { return __builtin_bswap64(id); }

class RocksDb final : public Contender {
 public:
  explicit RocksDb(const Setup& setup) : setup_(setup) {
    Checked status;
    // Opened only for reading, a database of one level would pass its row cache by.
    database_ = call("open", make_options(setup), folder_of(setup).c_str(), &status.message);
    status.check();
    family_ = call("get_default_column_family_handle", database_);
  }

  void use_threads(int threads) override { executor_ = make_thread_pool(threads); }

  void look_up(const std::vector<int64_t>& ids, std::span<float> out) override {
    std::vector<int64_t> distinct = ids;
    std::ranges::sort(distinct);
    distinct.erase(std::ranges::unique(distinct).begin(), distinct.end());
    values_.resize(distinct.size() * width_ + kRowOverreadBytes);
    const int64_t parts = executor_->concurrency();
    executor_->parallel_for(parts, [&](int64_t part) {
      const int64_t first = even_cut(std::ssize(distinct), parts, part);
      get(std::span(distinct).subspan(first,
                                      even_cut(std::ssize(distinct), parts, part + 1) - first),
          &values_[first * width_]);
    });
    rows_.clear();
    for (const int64_t id : ids)
      rows_.push_back(
          &values_[(std::ranges::lower_bound(distinct, id) - distinct.begin()) * width_]);
    pool(setup_, rows_, out);
  }

 private:
  void get(std::span<const int64_t> ids, std::byte* out) const {
    static const auto multi_get =
        function<void(void*, void*, void*, size_t, const uint64_t* const*, const size_t*, void**,
                      char**, bool)>("batched_multi_get_cf");
    static const auto value_of = function<const std::byte*(void*, size_t*)>("pinnableslice_value");
    static const auto destroy = function<void(void*)>("pinnableslice_destroy");
    std::vector<uint64_t> keys(ids.size());
    std::vector<const uint64_t*> addresses(ids.size());
    for (size_t i = 0; i < ids.size(); ++i) addresses[i] = &(keys[i] = key_of(ids[i]));
    const std::vector<size_t> sizes(ids.size(), sizeof(uint64_t));
    std::vector<void*> found(ids.size());
    std::vector<char*> errors(ids.size());
    multi_get(database_, read_options_, family_, ids.size(), addresses.data(), sizes.data(),
              found.data(), errors.data(), true);
    for (size_t i = 0; i < ids.size(); ++i) {
      Checked{errors[i]}.check();
      if (found[i] == nullptr) refuse("RocksDB lacks id {}", ids[i]);
      size_t size = 0;
      std::memcpy(out + i * width_, value_of(found[i], &size), width_);
      destroy(found[i]);
    }
  }

  const Setup setup_;
  const int64_t width_ = row_bytes(setup_.table.type(), setup_.table.embedding_dim);
  std::shared_ptr<Executor> executor_;
  void* database_ = nullptr;
  void* family_ = nullptr;
  void* const read_options_ = call("readoptions_create");
  std::vector<std::byte> values_;
  std::vector<const std::byte*> rows_;
};

}  // namespace

// One sorted file, so that a miss costs one read.
void write_rocksdb(const Setup& setup) {
  constexpr int64_t kChunkRows = 1 << 16;
  const SafetensorsFile file(setup.checkpoint);
  const int64_t stride = file.spec(kWeightName).row_bytes();
  const std::string sorted = setup.checkpoint.native() + ".sst";
  void* const options = make_options(setup);
  void* const writer = call("sstfilewriter_create", call("envoptions_create"), options);
  const auto put = function<void(void*, const uint64_t*, size_t, const std::byte*, size_t, char**)>(
      "sstfilewriter_put");
  Checked status;
  call<void>("sstfilewriter_open", writer, sorted.c_str(), &status.message);
  std::vector<std::byte> rows(kChunkRows * stride);
  for (int64_t id = 0; id < setup.table.rows(); ++id) {
    status.check();
    if (id % kChunkRows == 0)
      file.read_rows(kWeightName, id, std::min(kChunkRows, setup.table.rows() - id), rows.data());
    const uint64_t key = key_of(id);
    put(writer, &key, sizeof(key), &rows[id % kChunkRows * stride],
        row_bytes(setup.table.type(), setup.table.embedding_dim), &status.message);
  }
  call<void>("sstfilewriter_finish", writer, &status.message);
  void* const database = call("open", options, folder_of(setup).c_str(), &status.message);
  status.check();
  void* const moving = call("ingestexternalfileoptions_create");
  call<void>("ingestexternalfileoptions_set_move_files", moving, uint8_t{1});
  const char* const name = sorted.c_str();
  call<void>("ingest_external_file", database, &name, size_t{1}, moving, &status.message);
  status.check();
  call<void>("close", database);
}

std::unique_ptr<Contender> make_rocksdb(const Setup& setup) {
  return std::make_unique<RocksDb>(setup);
}

}  // namespace shardwright::bench
