load("//tools:rules.bzl", "sw_library")

sw_library(
    name = "report",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    copts = ["-O1"],
    visibility = ["//visibility:public"],
    deps = [
        "//core",
        "//planner",
        "@fmt",
    ],
)
