load("//tools:rules.bzl", "sw_binary")

sw_binary(
    name = "broadcast",
    srcs = ["broadcast.cc"],
    args = ["configs/ranking_request.json"],
    data = ["//configs:ranking_request.json"],
    deps = ["//inference:internal"],
)
