load("//tools:rules.bzl", "sw_binary")

sw_binary(
    name = "map_ids",
    srcs = ["map_ids.cc"],
    deps = [
        "//formats",
        "//quant",
        "//sharding/store",
    ],
)
