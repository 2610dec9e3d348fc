load("//tools:rules.bzl", "sw_library")

# What `shardwright calibrate` times, and how it turns the times into cost constants.
sw_library(
    name = "calibration",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:leaves"],
    deps = [
        "//core:internal",
        "//planner",
        "//quant",
        "//sharding",
    ],
)
