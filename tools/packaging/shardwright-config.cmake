# find_package(shardwright [COMPONENTS core torch])
#
#   shardwright::core    The planner, the quantizer and the engine. It links no LibTorch.
#   shardwright::torch   The LibTorch API, and groups over c10d. It exists if LibTorch is found:
#                        at SHARDWRIGHT_LIBTORCH, at find_package(Torch)'s prefix, or on CMAKE_PREFIX_PATH.

cmake_policy(PUSH)
cmake_policy(VERSION 3.18...3.25)

function(_shardwright_add_core prefix)
  find_package(Threads REQUIRED)
  set(libraries "${prefix}/lib/shardwright/libfmt.so.12" "${prefix}/lib/shardwright/libhwy.so.1"
    "${prefix}/lib/shardwright/liburing.so.2" Threads::Threads
    ${CMAKE_DL_LIBS})

  if(@HAS_CUDA@)  # For the CUDA runtime, which is in the library.
    list(APPEND libraries rt)
  endif()

  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("
    #include <cstddef>
    static_assert(_GLIBCXX_RELEASE >= @GCC_VERSION@, \"\");
    int main() {}" SHARDWRIGHT_LIBSTDCXX_IS_RECENT)
  if(NOT SHARDWRIGHT_LIBSTDCXX_IS_RECENT)
    list(APPEND libraries "${prefix}/lib/shardwright/gcc/libstdc++.so.6" "${prefix}/lib/shardwright/gcc/libgcc_s.so.1")
  endif()

  add_library(shardwright::core STATIC IMPORTED)
  set_target_properties(shardwright::core PROPERTIES
    IMPORTED_LOCATION "${prefix}/lib/libshardwright.a"
    INTERFACE_COMPILE_FEATURES cxx_std_20
    INTERFACE_INCLUDE_DIRECTORIES "${prefix}/include;${prefix}/include/shardwright/third_party"
    INTERFACE_LINK_LIBRARIES "${libraries}")
endfunction()

# c10d's NCCL header includes CUDA's and NCCL's. A PyTorch wheel has its own NCCL beside it, which must be the one used.
function(_shardwright_add_cuda_headers target torch_lib)
  find_package(CUDAToolkit REQUIRED)
  find_path(SHARDWRIGHT_NCCL_INCLUDE nccl.h HINTS "${torch_lib}/../../nvidia/nccl/include" "${torch_lib}/../include" REQUIRED)
  target_compile_definitions(${target} PRIVATE USE_C10D_NCCL)
  target_include_directories(${target} SYSTEM BEFORE PRIVATE "${SHARDWRIGHT_NCCL_INCLUDE}" ${CUDAToolkit_INCLUDE_DIRS})
  foreach(folder IN LISTS CUDAToolkit_INCLUDE_DIRS)
    target_include_directories(${target} SYSTEM PRIVATE "${folder}/cccl")
  endforeach()
endfunction()

function(_shardwright_add_torch prefix)
  if(SHARDWRIGHT_LIBTORCH)
    set(search PATHS "${SHARDWRIGHT_LIBTORCH}/lib" NO_DEFAULT_PATH)
  else()
    set(search HINTS "${TORCH_INSTALL_PREFIX}/lib")
  endif()
  find_library(SHARDWRIGHT_TORCH_CPU torch_cpu ${search})
  if(NOT SHARDWRIGHT_TORCH_CPU)
    return()
  endif()
  get_filename_component(lib "${SHARDWRIGHT_TORCH_CPU}" DIRECTORY)
  get_filename_component(include "${lib}/../include" ABSOLUTE)
  set(api "${include}/torch/csrc/api/include")
  if(NOT EXISTS "${api}/torch/version.h")
    return()
  endif()

  set(libraries "${SHARDWRIGHT_TORCH_CPU}" "${lib}/libc10.so")
  set(device cpu)
  if(@HAS_CUDA@ AND EXISTS "${lib}/libtorch_cuda.so")
    set(device cuda)
    list(APPEND libraries "${lib}/libtorch_cuda.so" "${lib}/libc10_cuda.so")
  endif()

  add_library(shardwright::libtorch INTERFACE IMPORTED)
  set_target_properties(shardwright::libtorch PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${include};${api}"
    INTERFACE_LINK_LIBRARIES "${libraries}")

  # LibTorch changes its ABI with every minor version. For any but the one that the archive was built with, the API
  # is compiled as part of the caller's project.
  set(version "")
  if(EXISTS "${include}/torch/headeronly/version.h")
    file(STRINGS "${include}/torch/headeronly/version.h" lines REGEX "^#define TORCH_VERSION_(MAJOR|MINOR) ")
    string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
    list(JOIN numbers "." version)
  endif()
  if(version STREQUAL "@TORCH_VERSION@" AND (device STREQUAL "cuda" OR NOT @HAS_CUDA@))
    add_library(shardwright::torch STATIC IMPORTED)
    set_target_properties(shardwright::torch PROPERTIES
      IMPORTED_LOCATION "${prefix}/lib/libshardwright_torch.a"
      INTERFACE_LINK_LIBRARIES "shardwright::core;shardwright::libtorch")
  else()
    if(NOT TARGET shardwright_torch)
      file(GLOB sources "${prefix}/share/shardwright/torch/*.cc" "${prefix}/share/shardwright/torch/${device}/*.cc")
      add_library(shardwright_torch STATIC EXCLUDE_FROM_ALL ${sources})
      set_target_properties(shardwright_torch PROPERTIES POSITION_INDEPENDENT_CODE ON)
      target_compile_definitions(shardwright_torch PRIVATE USE_C10D_GLOO)
      target_include_directories(shardwright_torch PRIVATE "${prefix}/share/shardwright/torch/include")
      target_link_libraries(shardwright_torch PUBLIC shardwright::core shardwright::libtorch)
      if(device STREQUAL "cuda")
        _shardwright_add_cuda_headers(shardwright_torch "${lib}")
      endif()
    endif()
    add_library(shardwright::torch INTERFACE IMPORTED)
    set_target_properties(shardwright::torch PROPERTIES INTERFACE_LINK_LIBRARIES shardwright_torch)
  endif()
endfunction()

get_filename_component(_shardwright_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." REALPATH)
if(NOT TARGET shardwright::core)
  _shardwright_add_core("${_shardwright_prefix}")
endif()
if(NOT TARGET shardwright::torch)
  _shardwright_add_torch("${_shardwright_prefix}")
endif()

foreach(_component core torch)
  if(TARGET shardwright::${_component})
    set(shardwright_${_component}_FOUND TRUE)
  endif()
endforeach()
foreach(_component IN LISTS shardwright_FIND_COMPONENTS)
  if(shardwright_FIND_REQUIRED_${_component} AND NOT shardwright_${_component}_FOUND)
    set(shardwright_FOUND FALSE)
    set(shardwright_NOT_FOUND_MESSAGE "There is no component '${_component}'. There is 'core', and also 'torch' once \
SHARDWRIGHT_LIBTORCH names the folder that has LibTorch's lib and include.")
  endif()
endforeach()

cmake_policy(POP)
