load("//tools:rules.bzl", "sw_library")

package(default_visibility = ["//:server_and_above"])

sw_library(
    name = "version_files",
    srcs = ["version_files.cc"],
    hdrs = ["version_files.h"],
    copts = ["-O1"],
    deps = ["//formats"],
)

sw_library(
    name = "signature",
    srcs = ["signature.cc"],
    hdrs = ["signature.h"],
    deps = ["//server/protocol:request"],
)

sw_library(
    name = "batching",
    srcs = ["batching.cc"],
    hdrs = ["batching.h"],
    deps = [
        "//core:internal",
        "//formats",
    ],
)

# Loading versions, and running them.
sw_library(
    name = "model",
    srcs = glob(
        ["*.cc"],
        exclude = [
            "batching.cc",
            "signature.cc",
            "version_files.cc",
        ],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = [
            "batching.h",
            "signature.h",
            "version_files.h",
        ],
    ),
    copts = ["-O1"],
    deps = [
        ":batching",
        ":signature",
        ":version_files",
        "//core:internal",
        "//formats",
        "//inference:internal",
        "//server/protocol:request",
        "//server/runtime",
        "//sharding",
        "//sharding/remote",
        "//sharding/store",
    ],
)
