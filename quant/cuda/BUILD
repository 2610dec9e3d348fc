load("//tools:nvcc.bzl", "ONLY_WITH_CUDA", "nvcc_object", "with_cuda")
load("//tools:rules.bzl", "sw_library")

package(default_visibility = ["//:sharding_and_above"])

# Needs no CUDA toolchain.
sw_library(
    name = "interface",
    hdrs = [
        "gpu.h",
        "kernels.h",
        "operands.h",
    ],
    deps = ["//core"],
)

sw_library(
    name = "bodies",
    hdrs = glob(["*_body.h"]) + [
        "bodies.h",
        "intrinsics.h",
        "operand_access.h",
    ],
    deps = [
        ":interface",
        "//core",
        "//quant:rows",
    ],
)

# What the layers above use. --config=cuda changes what it links, and nothing that they compile.
sw_library(
    name = "cuda",
    srcs = [
        "scratch.cc",
        "transfer.cc",
    ],
    hdrs = [
        "scratch.h",
        "transfer.h",
    ],
    implementation_deps = with_cuda(
        [":cuda_gpu"],
        otherwise = [":no_gpu"],
    ),
    deps = [
        ":interface",
        "//core",
    ],
)

sw_library(
    name = "no_gpu",
    srcs = ["no_gpu.cc"],
    visibility = ["//visibility:private"],
    deps = [
        ":interface",
        "//core",
    ],
)

sw_library(
    name = "launch_header",
    hdrs = ["launch.h"],
    target_compatible_with = ONLY_WITH_CUDA,
    visibility = ["//visibility:private"],
    deps = [":interface"],
)

nvcc_object(
    name = "launch",
    src = "launch.cu",
    target_compatible_with = ONLY_WITH_CUDA,
    visibility = ["//visibility:private"],
    deps = [
        ":bodies",
        ":launch_header",
    ],
)

sw_library(
    name = "cuda_gpu",
    srcs = [
        "cuda_gpu.cc",
        "pinned_uploader.cc",
        "runtime_calls.cc",
        ":launch",
    ],
    hdrs = [
        "pinned_uploader.h",
        "runtime_calls.h",
    ],
    target_compatible_with = ONLY_WITH_CUDA,
    visibility = ["//visibility:private"],
    deps = [
        ":interface",
        ":launch_header",
        "//core",
        "@cuda//:runtime",
    ],
)
