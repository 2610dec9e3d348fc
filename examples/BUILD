load("//tools:rules.bzl", "sw_binary")

# Each checks its own result, and tests/torch or tests/package runs it.
package(default_visibility = ["//tests:__subpackages__"])

sw_binary(
    name = "dlrm",
    srcs = ["dlrm.cc"],
    copts = [
        "-O0",
        "-U_FORTIFY_SOURCE",
    ],
    deps = ["//inference/torch"],
)

sw_binary(
    name = "ranking",
    srcs = ["ranking.cc"],
    deps = ["//inference"],
)

sw_binary(
    name = "run_package",
    srcs = ["run_package.cc"],
    deps = ["//inference"],
)

sw_binary(
    name = "serve_dlrm",
    srcs = ["serve_dlrm.cc"],
    copts = [
        "-O0",
        "-U_FORTIFY_SOURCE",
    ],
    deps = [
        "//inference",
        "@libtorch",
    ],
)
