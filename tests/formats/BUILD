load("//tools:rules.bzl", "sw_test")

filegroup(
    name = "version_1",
    srcs = glob(["version_1/*"]),
    visibility = ["//tests:__subpackages__"],
)

sw_test(
    name = "formats_test",
    size = "small",
    srcs = glob(["*.cc"]),
    data = [":version_1"],
    deps = [
        "//core:internal",
        "//formats",
        "//tests/support:checkpoint_edits",
        "//tests/support:errors",
        "//tests/support:mentions",
        "//tests/support:scratch_folder",
    ],
)
