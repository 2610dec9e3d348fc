load("//tools:rules.bzl", "sw_binary", "sw_test")

# These targets show it only the public headers.
sw_binary(
    name = "program",
    srcs = ["program.cc"],
    copts = [
        "-O0",
        "-U_FORTIFY_SOURCE",
    ],
    deps = [
        "//comm/threads",
        "//inference",
        "//planner/report",
    ],
)

sw_test(
    name = "released_test",
    size = "small",
    data = glob(["files/*"]) + [
        "program.txt",
        ":program",
    ],
    deps = ["//tests/support:scratch_folder"],
)
