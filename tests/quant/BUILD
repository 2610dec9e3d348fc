load("//tools:rules.bzl", "sw_test")

sw_test(
    name = "quant_test",
    deps = [
        "//core",
        "//quant",
        "//quant:rows",
        "//quant/cpu",
    ],
)
