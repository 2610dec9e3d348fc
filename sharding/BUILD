load("//tools:rules.bzl", "sw_library")

sw_library(
    name = "sharding",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:inference_and_above"],
    deps = [
        "//core",
        "//quant",
        "//quant:rows",
        "//quant/cpu",
    ],
)
