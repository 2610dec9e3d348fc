load("//tools:rules.bzl", "sw_library")

# The LibTorch face. It only hands memory to the engine, so it is optimized lightly, to compile sooner.
sw_library(
    name = "torch",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    copts = ["-O1"],
    visibility = ["//visibility:public"],
    deps = [
        "//core",
        "//formats",
        "//inference",
        "//quant",
        "//sharding",
        "@libtorch",
    ],
)
