load("//tools:rules.bzl", "sw_library")

# What goes where, and the interfaces that carry it. Nothing here touches weights or a device.
sw_library(
    name = "lookup",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:server_and_above",
        "//sharding:__subpackages__",
    ],
    deps = [
        "//core:internal",
        "//sharding/types",
    ],
)
