load("//tools:nvcc.bzl", "ONLY_WITH_CUDA", "with_cuda")
load("//tools:rules.bzl", "sw_library", "sw_public_library")

# It only hands memory to LibTorch, so it is optimized lightly, to compile sooner.
sw_public_library(
    name = "c10d",
    srcs = [
        "adapter.cc",
        "join.cc",
    ],
    hdrs = [
        "adapter.h",
        "join.h",
        "store.h",
    ],
    copts = ["-O1"],
    implementation_deps = with_cuda(
        [":nccl"],
        otherwise = [":no_nccl"],
    ),
    deps = [
        ":nccl_header",
        "//comm:internal",
        "//core:internal",
        "//third_party/gloo:declarations",
        "@libtorch",
    ],
)

sw_library(
    name = "nccl_header",
    hdrs = ["nccl.h"],
    deps = [
        "//comm:internal",
        "@libtorch",
    ],
)

sw_library(
    name = "nccl",
    srcs = ["nccl.cc"],
    copts = ["-O1"],
    local_defines = ["USE_C10D_NCCL"],
    target_compatible_with = ONLY_WITH_CUDA,
    deps = [
        ":nccl_header",
        "@cuda//:libtorch",
    ],
)

sw_library(
    name = "no_nccl",
    srcs = ["no_nccl.cc"],
    deps = [":nccl_header"],
)
