load("//tools:rules.bzl", "sw_public_library")

# All of Shardwright that needs no LibTorch.
sw_public_library(
    name = "inference",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    linkopts = ["-ldl"],
    deps = [
        "//comm:internal",
        "//core:internal",
        "//formats",
        "//planner",
        "//quant",
        "//quant:rows",
        "//quant/cpu",
        "//quant/cuda",
        "//sharding",
        "//sharding/store",
    ],
)
