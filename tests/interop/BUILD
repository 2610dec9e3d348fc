load("//tools:rules.bzl", "sw_test")

sw_test(
    name = "torchrec_test",
    data = glob(["fixtures/**"]),
    deps = [
        "//core:internal",
        "//formats",
        "//inference:internal",
        "//quant",
        "//sharding",
        "//tests/support:errors",
    ],
)

filegroup(
    name = "fixture_files",
    testonly = True,
    srcs = glob(["fixtures/**"]),
    visibility = ["//tests:__subpackages__"],
)
