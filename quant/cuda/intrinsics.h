// All that differs between a kernel's body on the GPU and the same source on the CPU.
//
// A body is `run_block(kernel, block)`. It does its work in steps, `block.step([&](int thread)
// {})`, with a barrier between one step and the next. Threads meet only there, through
// `block.shared`; nothing relies on the lanes of a warp running together. Code outside a step runs
// on every thread. It must not write, and may read `block.shared` only by `block.read(field)`,
// which sees all that earlier steps wrote.

#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "shardwright/core/half.h"

#ifdef __CUDACC__
#define SHARDWRIGHT_BODY __host__ __device__ __forceinline__
#else
#define SHARDWRIGHT_BODY inline
#endif

// An array stays in registers only if every loop over it is unrolled.
#ifdef __CUDA_ARCH__
#define SHARDWRIGHT_UNROLLED _Pragma("unroll")
#define SHARDWRIGHT_ROLLED _Pragma("unroll 1")
#else
#define SHARDWRIGHT_UNROLLED
#define SHARDWRIGHT_ROLLED
#endif

namespace shardwright::cuda {

// Whoever runs bodies on the CPU defines these. The first two see every access to the GPU's memory
// and to the host's.
void check_emulated_access(const void* address, size_t alignment);
void check_emulated_host_access(const void* address);
void start_emulated_copy(void* to, const void* from, size_t bytes);
void finish_emulated_copies();

// The shared memory of a kernel's block. A body that needs some specializes it.
template <typename Kernel>
struct Shared {};

// What each thread of a block keeps from one step to the next. On the GPU that is its registers.
template <typename T, int kThreads>
class PerThread {
 public:
#ifdef __CUDA_ARCH__
  SHARDWRIGHT_BODY T& operator[](int /*thread*/) { return values_[0]; }

 private:
  T values_[1];
#else
  SHARDWRIGHT_BODY T& operator[](int thread) { return values_[thread]; }

 private:
  T values_[kThreads];
#endif
};

// Moved by one instruction.
template <int kCount>
struct alignas(4 * kCount) [[gnu::may_alias]] Words {
  uint32_t word[kCount];
};

// Reads memory that no thread of this launch writes, through the read-only cache.
template <typename T>
SHARDWRIGHT_BODY T load(const T* address) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, Words<4>>) {
    const uint4 words = __ldg(reinterpret_cast<const uint4*>(address));
    return {words.x, words.y, words.z, words.w};
  } else if constexpr (std::is_same_v<T, Words<2>>) {
    const uint2 words = __ldg(reinterpret_cast<const uint2*>(address));
    return {words.x, words.y};
  } else if constexpr (std::is_same_v<T, Words<1>>) {
    return {__ldg(reinterpret_cast<const uint32_t*>(address))};
  } else {
    return __ldg(address);
  }
#else
  check_emulated_access(address, alignof(T));
  return *address;
#endif
}

template <typename T>
SHARDWRIGHT_BODY T load_as(const std::byte* address) {
  return load(reinterpret_cast<const T*>(address));
}

// For a struct that is read a field at a time.
template <typename T>
SHARDWRIGHT_BODY const T& in_global_memory(const T* address) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(address));
#else
  check_emulated_access(address, alignof(T));
#endif
  return *address;
}

template <typename T>
SHARDWRIGHT_BODY void store(T* address, const T& value) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(address));
#else
  check_emulated_access(address, alignof(T));
#endif
  *address = value;
}

template <typename T>
SHARDWRIGHT_BODY void store_as(std::byte* address, const T& value) {
  store(reinterpret_cast<T*>(address), value);
}

// To read and write. It gives no hint of the address space, on which nvcc 13.0 fails for some
// pointers that were themselves read from memory.
template <typename T>
SHARDWRIGHT_BODY T& in_any_memory(T* address) {
#ifndef __CUDA_ARCH__
  check_emulated_access(address, alignof(T));
#endif
  return *address;
}

// To memory of Gpu::allocate_mapped(). A plain store, since PCIe need not carry atomic ones.
SHARDWRIGHT_BODY void store_on_host(uint32_t* address, uint32_t value) {
#ifndef __CUDA_ARCH__
  check_emulated_host_access(address);
#endif
  *static_cast<volatile uint32_t*>(address) = value;
}

// Starts to copy 4 or 16 bytes from the GPU's memory to shared memory, without a register to wait
// on. They may be read once this thread has called finish_copies(), or by others in the next step.
template <typename T>
SHARDWRIGHT_BODY void start_copy(T* to, const std::byte* from) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 16);
#ifdef __CUDA_ARCH__
  const auto shared = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  const size_t global = __cvta_generic_to_global(from);
  if constexpr (sizeof(T) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared), "l"(global) : "memory");
  }
#else
  check_emulated_access(from, sizeof(T));
  start_emulated_copy(to, from, sizeof(T));
#endif
}

SHARDWRIGHT_BODY void finish_copies() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.wait_all;" ::: "memory");
#else
  finish_emulated_copies();
#endif
}

// Returns the old value.
SHARDWRIGHT_BODY uint64_t atomic_add(uint64_t* address, uint64_t value) {
#ifdef __CUDA_ARCH__
  return atomicAdd(reinterpret_cast<unsigned long long*>(address), value);
#else
  store(address, load(address) + value);
  return *address - value;
#endif
}

SHARDWRIGHT_BODY void atomic_min(uint64_t* address, uint64_t value) {
#ifdef __CUDA_ARCH__
  atomicMin(reinterpret_cast<unsigned long long*>(address), value);
#else
  store(address, std::min(load(address), value));
#endif
}

SHARDWRIGHT_BODY void atomic_or(uint32_t* address, uint32_t value) {
#ifdef __CUDA_ARCH__
  atomicOr(address, value);
#else
  store(address, load(address) | value);
#endif
}

// (word & mask) | bits. Left to itself, the compiler spends an instruction on each constant.
SHARDWRIGHT_BODY uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
#ifdef __CUDA_ARCH__
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
#else
  return (word & mask) | bits;
#endif
}

// Of the low 16 bits.
SHARDWRIGHT_BODY float widen_fp16(uint32_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
  return value;
#else
  return fp16_to_float(static_cast<uint16_t>(bits));
#endif
}

// These two round to nearest, ties to even, and put `low` in the low 16 bits.
SHARDWRIGHT_BODY uint32_t narrow_to_fp16(float low, float high) {
#ifdef __CUDA_ARCH__
  uint32_t bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
#else
  return float_to_fp16(low) | uint32_t{float_to_fp16(high)} << 16;
#endif
}

SHARDWRIGHT_BODY uint32_t narrow_to_bf16(float low, float high) {
#ifdef __CUDA_ARCH__
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
#else
  return float_to_bf16(low) | uint32_t{float_to_bf16(high)} << 16;
#endif
}

}  // namespace shardwright::cuda
