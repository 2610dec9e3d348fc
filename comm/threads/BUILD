load("//tools:rules.bzl", "sw_library")

sw_library(
    name = "threads",
    srcs = ["thread_group.cc"],
    hdrs = ["thread_group.h"],
    visibility = ["//visibility:public"],
    deps = [
        "//comm",
        "//core",
    ],
)
