load("//tools:rules.bzl", "sw_library")

sw_library(
    name = "sharding",
    srcs = glob(["**/*.cc"]),
    hdrs = glob(["**/*.h"]),
    visibility = ["//:inference_and_above"],
    deps = [
        "//comm:internal",
        "//core:internal",
        "//quant",
        "//quant:rows",
        "//quant/cpu",
        "//quant/cuda",
    ],
)
