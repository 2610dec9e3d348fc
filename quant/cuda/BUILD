load("//tools:nvcc.bzl", "ONLY_WITH_CUDA", "nvcc_object", "with_cuda")
load("//tools:rules.bzl", "sw_library")

package(default_visibility = ["//:sharding_and_above"])

# Needs no CUDA toolchain.
sw_library(
    name = "interface",
    hdrs = [
        "gpu.h",
        "kernels.h",
        "lookup_kernels.h",
        "operands.h",
    ],
    deps = ["//core:internal"],
)

sw_library(
    name = "tuning",
    srcs = ["tuning.cc"],
    hdrs = ["tuning.h"],
    deps = [
        ":interface",
        "//core:internal",
    ],
)

sw_library(
    name = "bodies",
    hdrs = glob(["*_body.h"]) + [
        "bodies.h",
        "column_sums.h",
        "intrinsics.h",
        "lookup_steps.h",
        "operand_access.h",
    ],
    deps = [
        ":interface",
        "//core:internal",
        "//quant:rows",
    ],
)

# What the layers above use. --config=cuda changes what it links, and nothing that they compile.
sw_library(
    name = "cuda",
    srcs = [
        "fault_records.cc",
        "lookups.cc",
        "peer_access.cc",
        "row_caches.cc",
        "scratch.cc",
        "transfer.cc",
    ],
    hdrs = [
        "fault_records.h",
        "lookups.h",
        "peer_access.h",
        "row_caches.h",
        "scratch.h",
        "transfer.h",
    ],
    implementation_deps = with_cuda(
        [":cuda_gpu"],
        otherwise = [":no_gpu"],
    ),
    deps = [
        ":interface",
        ":tuning",
        "//core:internal",
    ],
)

sw_library(
    name = "no_gpu",
    srcs = ["no_gpu.cc"],
    visibility = ["//visibility:private"],
    deps = [
        ":interface",
        "//core:internal",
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
    resource_report = "launch_resources.txt",
    target_compatible_with = ONLY_WITH_CUDA,
    visibility = ["//tests/cuda:__pkg__"],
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
        ":tuning",
        "//core:internal",
        "@cuda//:runtime",
    ],
)
