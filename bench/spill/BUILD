load("//tools:rules.bzl", "sw_binary")

sw_binary(
    name = "worker",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    linkopts = ["-ldl"],
    deps = [
        "//formats",
        "//inference:internal",
        "//quant/cpu",
        "//tests/support:zipf",
    ],
)
