load("//tools:rules.bzl", "sw_test")

sw_test(
    name = "torchrec_test",
    data = glob(["fixtures/**"]),
    deps = [
        "//core",
        "//formats",
        "//inference",
        "//quant",
        "//sharding",
        "//tests/support:errors",
    ],
)
