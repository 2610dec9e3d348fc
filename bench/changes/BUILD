load("//tools:rules.bzl", "sw_binary")

sw_binary(
    name = "changes",
    srcs = ["changes.cc"],
    deps = ["//inference:internal"],
)
