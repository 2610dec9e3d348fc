load("//tools:rules.bzl", "sw_library")

sw_library(
    name = "report",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    copts = ["-O1"],
    visibility = ["//:inference_and_above"],
    deps = [
        "//core",
        "//planner",
        "@fmt",
    ],
)
