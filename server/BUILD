load("//tools:rules.bzl", "sw_library")

package(default_visibility = ["//:server_and_above"])

sw_library(
    name = "http_server",
    srcs = ["http_server.cc"],
    hdrs = ["http_server.h"],
    implementation_deps = ["@server_libraries//:beast"],
    deps = [
        "//server/protocol:json",
        "//server/runtime",
    ],
)

# The inference service, and its two protocols.
sw_library(
    name = "server",
    srcs = glob(
        ["*.cc"],
        exclude = ["http_server.cc"],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["http_server.h"],
    ),
    deps = [
        ":http_server",
        "//core:internal",
        "//formats",
        "//server/fleet",
        "//server/model",
        "//server/protocol:json",
        "//server/protocol:protobuf",
        "//server/runtime",
        "@server_libraries//:grpc",
    ],
)
