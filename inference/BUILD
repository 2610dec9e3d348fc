load("//tools:rules.bzl", "sw_library")

# All of Shardwright that needs no LibTorch.
sw_library(
    name = "inference",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//visibility:public"],
    deps = [
        "//comm",
        "//core",
        "//formats",
        "//planner",
        "//quant",
        "//quant:rows",
        "//quant/cpu",
        "//quant/cuda",
        "//sharding",
    ],
)
