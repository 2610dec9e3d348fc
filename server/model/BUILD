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

# Loading versions, and running them.
sw_library(
    name = "model",
    srcs = glob(
        ["*.cc"],
        exclude = [
            "signature.cc",
            "version_files.cc",
        ],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = [
            "signature.h",
            "version_files.h",
        ],
    ),
    copts = ["-O1"],
    deps = [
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
