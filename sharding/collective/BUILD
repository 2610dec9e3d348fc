load("//tools:rules.bzl", "sw_library")

# One process for each rank: requests, loads, updates and reloads.
sw_library(
    name = "collective",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:leaves",
        "//sharding:__subpackages__",
    ],
    deps = [
        "//comm:internal",
        "//core:internal",
        "//quant",
        "//quant:rows",
        "//quant/cuda",
        "//sharding/lookup",
        "//sharding/store",
        "//sharding/types",
    ],
)
