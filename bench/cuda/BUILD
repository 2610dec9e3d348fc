load("//tools:nvcc.bzl", "ONLY_WITH_CUDA")
load("//tools:rules.bzl", "sw_binary", "sw_library")

sw_library(
    name = "lookup_benchmark",
    srcs = ["lookup_benchmark.cc"],
    hdrs = ["lookup_benchmark.h"],
    visibility = ["//tests/cuda:__pkg__"],
    deps = [
        "//core:internal",
        "//quant:rows",
        "//quant/cuda",
    ],
)

sw_library(
    name = "main",
    srcs = ["main.cc"],
    copts = ["-O1"],
    visibility = ["//tests/cuda/rehearsal:__pkg__"],
    deps = [
        ":lookup_benchmark",
        "//tests/cuda:kernel_checks",
        "@fmt",
    ],
    alwayslink = True,
)

# It links nothing but glibc dynamically, so it can be copied to any machine with a GPU.
sw_binary(
    name = "gpu_check",
    srcs = ["static_fmt.cc"],
    copts = ["-O1"],
    linkopts = [
        "-s",
        "-static-libgcc",
        "-Wl,--as-needed",
        "-l:libstdc++.a",
    ],
    target_compatible_with = ONLY_WITH_CUDA,
    deps = [
        ":main",
        "@fmt",
    ],
)
