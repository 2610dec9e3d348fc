load("//tools:nvcc.bzl", "ONLY_WITH_CUDA")
load("//tools:rules.bzl", "sw_library", "sw_test")

package(default_visibility = ["//tests:__subpackages__"])

sw_library(
    name = "graph_capture",
    hdrs = ["graph_capture.h"],
    deps = ["//quant/cuda:interface"],
)

# It comes before //quant/cuda on the linker's command line, and so takes the place of its GPUs.
sw_library(
    name = "emulated_gpu",
    testonly = True,
    srcs = [
        "emulated_gpu.cc",
        "emulated_grid.cc",
        "guarded_memory.cc",
    ],
    hdrs = [
        "emulated_gpu.h",
        "emulated_grid.h",
        "guarded_memory.h",
    ],
    copts = [
        "-O1",
        "-g1",
        "-fsanitize=address",
    ],
    linkopts = ["-fsanitize=address"],
    deps = [
        ":graph_capture",
        "//core",
        "//quant/cuda",
        "//quant/cuda:bodies",
    ],
    alwayslink = True,
)

sw_library(
    name = "real_gpu",
    srcs = ["real_graph_capture.cc"],
    target_compatible_with = ONLY_WITH_CUDA,
    deps = [
        ":graph_capture",
        "//core",
        "@cuda//:runtime",
    ],
    alwayslink = True,
)

sw_library(
    name = "kernel_checks",
    srcs = glob(["*_checks.cc"]),
    hdrs = [
        "canvas.h",
        "kernel_checks.h",
    ],
    copts = ["-O1"],
    visibility = ["//:leaves"],
    deps = [
        "//core",
        "//quant:rows",
        "//quant/cuda",
    ],
)

sw_library(
    name = "gpu_test",
    testonly = True,
    hdrs = ["gpu_test.h"],
    deps = [
        "//quant/cuda",
        "@googletest",
    ],
)

# Compiled once, and linked against each kind of GPU.
sw_library(
    name = "suites",
    testonly = True,
    srcs = ["kernels_test.cc"],
    copts = [
        "-O0",
        "-U_FORTIFY_SOURCE",
    ],
    deps = [
        ":gpu_test",
        ":kernel_checks",
        "//bench/cuda:lookup_benchmark",
    ],
    alwayslink = True,
)

sw_test(
    name = "emulated_test",
    srcs = ["emulator_test.cc"],
    deps = [
        ":emulated_gpu",
        ":suites",
    ],
)

cc_test(
    name = "on_gpu_test",
    timeout = "long",
    tags = [
        "exclusive",
        "gpu",
        "no-sandbox",
    ],
    deps = [
        ":real_gpu",
        ":suites",
    ],
)
