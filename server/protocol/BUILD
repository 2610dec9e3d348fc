load("//tools:rules.bzl", "sw_library")

package(default_visibility = ["//:server_and_above"])

_PROTOS = [
    "inference",
    "reflection",
    "shards",
]

genrule(
    name = "generated",
    srcs = [name + ".proto" for name in _PROTOS],
    outs = [name + suffix for name in _PROTOS for suffix in [
        ".pb.cc",
        ".pb.h",
    ]],
    cmd = "$(location @server_libraries//:bin/protoc) -I$$(dirname $(location inference.proto)) --cpp_out=$(RULEDIR) $(SRCS)",
    tools = ["@server_libraries//:bin/protoc"],
)

sw_library(
    name = "messages",
    srcs = [name + ".pb.cc" for name in _PROTOS],
    hdrs = [name + ".pb.h" for name in _PROTOS],
    copts = [
        "-O1",
        "-w",
    ],
    deps = ["@server_libraries//:protobuf"],
)

# Requests and responses as plain values.
sw_library(
    name = "request",
    srcs = [
        "request.cc",
        "status.cc",
    ],
    hdrs = [
        "request.h",
        "status.h",
    ],
    deps = [
        "//core:internal",
        "//formats",
    ],
)

sw_library(
    name = "json",
    srcs = [
        "json_request.cc",
        "json_response.cc",
    ],
    hdrs = ["json_codec.h"],
    implementation_deps = ["@server_libraries//:simdjson"],
    deps = [":request"],
)

sw_library(
    name = "protobuf",
    srcs = ["protobuf_codec.cc"],
    hdrs = ["protobuf_codec.h"],
    copts = ["-O1"],
    deps = [
        ":messages",
        ":request",
    ],
)
