// Checks of each kernel against a plain loop, on whichever GPU is linked. They need no test
// framework, so that they also fit in a program that can be copied to another machine.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "shardwright/core/error.h"
#include "shardwright/quant/cuda/scratch.h"
#include "shardwright/quant/cuda/transfer.h"

namespace shardwright::cuda {

struct KernelCheck {
  std::string name;
  std::function<void(Scratch& scratch)> run;  // Throws if the kernel is wrong.

  void run_on(Gpu& gpu) const {
    const std::shared_ptr<Stream> stream = gpu.new_stream();
    {
      Scratch scratch(*stream);
      run(scratch);
    }
    stream->synchronize();  // So that the memory is free for the next.
  }
};

std::vector<KernelCheck> lookup_checks();
std::vector<KernelCheck> batch_checks();
std::vector<KernelCheck> row_checks();

inline std::vector<KernelCheck> kernel_checks() {
  std::vector<KernelCheck> all;
  for (const auto& some : {lookup_checks(), batch_checks(), row_checks()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

// The rest is for writing checks.

template <typename T>
std::vector<T> fetch(const T* values, int64_t count, Scratch& scratch) {
  return download(values, count, scratch.stream());
}

template <typename T>
void require_equal(const std::vector<T>& actual, const std::vector<T>& expected,
                   std::string_view what) {
  if (actual.size() != expected.size()) {
    fail(ErrorKind::kInternal, "{}: {} values, not {}", what, actual.size(), expected.size());
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i]) continue;
    fail(ErrorKind::kInternal, "{}: value {} is {}, not {}", what, i, actual[i], expected[i]);
  }
}

inline void require_equal(int64_t actual, int64_t expected, std::string_view what) {
  if (actual != expected) fail(ErrorKind::kInternal, "{} is {}, not {}", what, actual, expected);
}

// As int64 or int32, with unused entries between them if `step` is above 1.
inline Indices upload_indices(const std::vector<int64_t>& values, bool is_wide, int64_t step,
                              Scratch& scratch) {
  const int64_t words = (is_wide ? 2 : 1) * step;
  std::vector<int32_t> stored(values.size() * words, 0x55555555);
  for (size_t i = 0; i < values.size(); ++i) {
    stored[i * words] = static_cast<int32_t>(values[i]);
    if (is_wide) stored[i * words + 1] = static_cast<int32_t>(values[i] >> 32);
  }
  return {reinterpret_cast<const std::byte*>(scratch.upload(stored)), words * 4, is_wide};
}

inline Faults* no_faults(Scratch& scratch) { return scratch.upload(std::vector<Faults>(1)); }

}  // namespace shardwright::cuda
