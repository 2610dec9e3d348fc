load("//tools:rules.bzl", "sw_test")

sw_test(
    name = "formats_test",
    size = "small",
    srcs = glob(["*.cc"]),
    data = glob(["version_1/*"]),
    deps = [
        "//core",
        "//formats",
        "//tests/support:checkpoint_edits",
        "//tests/support:errors",
        "//tests/support:mentions",
        "//tests/support:scratch_folder",
    ],
)
