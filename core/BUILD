load("//tools:rules.bzl", "sw_public_library")

sw_public_library(
    name = "core",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    implementation_deps = ["@xxhash"],
    linkopts = ["-pthread"],
    deps = ["@fmt"],
)
