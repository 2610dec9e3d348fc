load("//tools:rules.bzl", "sw_library")

sw_library(
    name = "core",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    implementation_deps = ["@xxhash"],
    linkopts = ["-pthread"],
    visibility = ["//visibility:public"],
    deps = ["@fmt"],
)
