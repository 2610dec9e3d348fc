#include <dlfcn.h>

#include "bench/lookup/worker/bare_kernel.h"
#include "shardwright/core/error.h"

namespace shardwright::bench {
namespace {

// FBGEMM's wheel has no headers. These are the types and symbols of
// GenerateEmbeddingSpMDMWithStrides and GenerateEmbeddingSpMDMNBitWithStrides, for int32 ids and
// offsets and fp32 outputs.
template <typename Stored>
using Kernel =
    std::function<bool(int64_t bags, int64_t ids, int64_t rows, const Stored* table,
                       const int32_t* values, const int32_t* offsets, const float*, float* out)>;
template <typename Stored>
using Generator = Kernel<Stored>(int64_t dim, bool weighted, bool mean, int prefetch,
                                 bool positional, bool offsets, int64_t out_stride,
                                 int64_t in_stride, bool scale_last, bool no_bag, bool bf16_out,
                                 bool bf16_in);
using NBitGenerator = Kernel<uint8_t>(int bits, int64_t dim, bool weighted, bool mean, int prefetch,
                                      bool positional, bool offsets, int64_t out_stride,
                                      int64_t in_stride, bool scale_last, bool bf16_out,
                                      bool no_bag, int out_bits);
constexpr const char* kInt8Symbol =
    "_ZN6fbgemm33GenerateEmbeddingSpMDMWithStridesIhiifLb0EEENS_29EmbeddingSpMDMKernelSignatureIT_"
    "T0_T1_T2_E4TypeElbbibbllbbbb";
constexpr const char* kFp16Symbol =
    "_ZN6fbgemm33GenerateEmbeddingSpMDMWithStridesItiifLb0EEENS_29EmbeddingSpMDMKernelSignatureIT_"
    "T0_T1_T2_E4TypeElbbibbllbbbb";
constexpr const char* kNBitSymbol =
    "_ZN6fbgemm37GenerateEmbeddingSpMDMNBitWithStridesIiifLb0EEENS_"
    "29EmbeddingSpMDMKernelSignatureIhT_T0_T1_E4TypeEilbbibbllbbbi";

constexpr int kPrefetch = 16;  // As TorchRec's operator asks for.

template <typename Function>
Function* find_symbol(const std::vector<std::string>& libraries, const char* symbol) {
  void* handle = nullptr;
  for (const std::string& library : libraries) {
    handle = dlopen(library.c_str(), RTLD_LAZY);
    if (handle == nullptr) break;
  }
  void* found = handle == nullptr ? nullptr : dlsym(handle, symbol);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread.
  if (found == nullptr) refuse("cannot use FBGEMM: {}", dlerror());
  return reinterpret_cast<Function*>(found);
}

template <typename Stored, typename Generate>
BareKernel for_all_tables(const std::vector<BareTable>& tables, const Generate& generate) {
  std::vector<Kernel<Stored>> kernels;
  kernels.reserve(tables.size());
  for (const BareTable& table : tables) kernels.push_back(generate(table));
  return [tables, kernels](const BareBatch& batch, float* out) {
    for (size_t t = 0; t < tables.size(); ++t) {
      const int32_t* offsets = &batch.offsets[t * batch.samples];
      if (!kernels[t](batch.samples, offsets[batch.samples] - offsets[0], tables[t].rows,
                      reinterpret_cast<const Stored*>(tables[t].data), batch.ids + offsets[0],
                      offsets, nullptr, out + tables[t].output_column)) {
        refuse("FBGEMM refused the ids of table {}", t);
      }
    }
  };
}

template <typename Stored>
BareKernel whole_bytes(const std::vector<BareTable>& tables, Generator<Stored>* generator,
                       int64_t columns) {
  return for_all_tables<Stored>(tables, [&](const BareTable& table) {
    return generator(table.dim, false, false, kPrefetch, false, true, columns,
                     table.stride_bytes / int64_t{sizeof(Stored)}, false, false, false, false);
  });
}

}  // namespace

BareKernel make_fbgemm(const std::vector<BareTable>& tables,
                       const std::vector<std::string>& libraries) {
  const int64_t columns = tables.back().output_column + tables.back().dim;
  const DataType type = tables.front().type;
  if (type == DataType::kFp32) refuse("FBGEMM is not timed in FP32");
  if (type == DataType::kInt8) {
    return whole_bytes(tables, find_symbol<Generator<uint8_t>>(libraries, kInt8Symbol), columns);
  }
  if (type == DataType::kFp16) {
    return whole_bytes(tables, find_symbol<Generator<uint16_t>>(libraries, kFp16Symbol), columns);
  }
  auto* generator = find_symbol<NBitGenerator>(libraries, kNBitSymbol);
  return for_all_tables<uint8_t>(tables, [&](const BareTable& table) {
    return generator(bits_per_value(type), table.dim, false, false, kPrefetch, false, true, columns,
                     table.stride_bytes, false, false, false, 32);
  });
}

}  // namespace shardwright::bench
