load("//tools:rules.bzl", "sw_library")

package(default_visibility = ["//:server_and_above"])

sw_library(
    name = "routing",
    srcs = ["routing.cc"],
    hdrs = ["routing.h"],
)

# Front ends and shard servers.
sw_library(
    name = "fleet",
    srcs = glob(
        ["*.cc"],
        exclude = ["routing.cc"],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["routing.h"],
    ),
    copts = ["-O1"],
    deps = [
        ":routing",
        "//core:internal",
        "//server/model",
        "//server/protocol:protobuf",
        "//server/runtime",
        "//sharding/lookup",
        "//sharding/remote",
        "@server_libraries//:grpc",
    ],
)
