load("//tools:rules.bzl", "sw_binary", "sw_library")

sw_library(
    name = "flag_set",
    srcs = ["flag_set.cc"],
    hdrs = ["flag_set.h"],
    copts = ["-O1"],
    deps = [
        "//core",
        "@cli11",
    ],
)

sw_library(
    name = "commands",
    srcs = glob(
        ["*.cc"],
        exclude = [
            "flag_set.cc",
            "main.cc",
            "rank_main.cc",
        ],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["flag_set.h"],
    ),
    copts = ["-O1"],
    visibility = ["//:leaves"],
    deps = [
        ":flag_set",
        "//comm",
        "//core",
        "//formats",
        "//inference",
        "//inference/calibration",
        "//planner",
        "//planner/report",
        "//quant/cpu",
        "//sharding",
    ],
)

sw_binary(
    name = "shardwright",
    srcs = ["main.cc"],
    data = [":shardwright-rank"],
    visibility = ["//visibility:public"],
    deps = [":commands"],
)

sw_binary(
    name = "shardwright-rank",
    srcs = ["rank_main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        ":commands",
        "//comm/c10d",
    ],
)
