load("//tools:rules.bzl", "sw_public_library")

sw_public_library(
    name = "comm",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    deps = ["//core:internal"],
)
