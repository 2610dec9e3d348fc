load("//tools:nvcc.bzl", "ONLY_WITH_CUDA", "with_cuda")
load("//tools:rules.bzl", "sw_library", "sw_public_library")

# The LibTorch API. It only hands memory to the engine, so it is optimized lightly, to compile sooner.
sw_public_library(
    name = "torch",
    srcs = glob(
        ["*.cc"],
        exclude = ["*current_stream.cc"],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["current_stream.h"],
    ),
    copts = ["-O1"],
    implementation_deps = with_cuda(
        [":current_stream"],
        otherwise = [":no_current_stream"],
    ),
    deps = [
        ":current_stream_header",
        "//core:internal",
        "//formats",
        "//inference:internal",
        "//quant",
        "//sharding",
        "@libtorch",
    ],
)

sw_library(
    name = "current_stream_header",
    hdrs = ["current_stream.h"],
)

sw_library(
    name = "current_stream",
    srcs = ["current_stream.cc"],
    target_compatible_with = ONLY_WITH_CUDA,
    deps = [
        ":current_stream_header",
        "@cuda//:libtorch",
    ],
)

sw_library(
    name = "no_current_stream",
    srcs = ["no_current_stream.cc"],
    deps = [":current_stream_header"],
)
