load("//tools:rules.bzl", "sw_library")

package(default_visibility = ["//:server_and_above"])

# It needs none of the server's libraries, so the `shardwright` command may use it.
sw_library(
    name = "options",
    hdrs = [
        "memory_needs.h",
        "options.h",
    ],
)

# Logs, metrics, credentials and the queue.
sw_library(
    name = "runtime",
    srcs = glob(["*.cc"]),
    hdrs = glob(
        ["*.h"],
        exclude = [
            "memory_needs.h",
            "options.h",
        ],
    ),
    copts = ["-O1"],
    implementation_deps = ["@server_libraries//:openssl"],
    deps = [
        ":options",
        "//core:internal",
        "//formats",
        "//server/protocol:request",
        "@server_libraries//:prometheus",
    ],
)
