# Builds the examples against the archive that tools/package makes:
#
#   cmake -S examples -B build -DCMAKE_PREFIX_PATH=ARCHIVE [-DSHARDWRIGHT_LIBTORCH=FOLDER]
#   cmake --build build

cmake_minimum_required(VERSION 3.18)
project(shardwright_examples CXX)

find_package(shardwright 0.1 REQUIRED)

add_executable(ranking ranking.cc)
target_link_libraries(ranking shardwright::core)

add_executable(run_package run_package.cc)
target_link_libraries(run_package shardwright::core)

if(TARGET shardwright::torch)
  add_executable(dlrm dlrm.cc)
  target_link_libraries(dlrm shardwright::torch)

  add_executable(serve_dlrm serve_dlrm.cc)
  target_link_libraries(serve_dlrm shardwright::torch)
endif()
