load("//tools:rules.bzl", "sw_binary", "sw_library")

sw_library(
    name = "headers",
    hdrs = glob(["*.h"]),
)

# The package's extension. It carries its own libstdc++ and exports one symbol, so it loads beside
# whichever PyTorch the process has. It only hands memory to the engine, so it is optimized lightly.
sw_binary(
    name = "_native.so",
    srcs = glob(["*.cc"]),
    additional_linker_inputs = ["exports.map"],
    copts = [
        "-O1",
        "-fvisibility=hidden",
    ],
    linkopts = [
        "-l:libstdc++.a",
        "-Wl,--version-script=$(location exports.map)",
        "-Wl,--strip-all",
    ],
    linkshared = True,
    deps = [
        ":headers",
        "//cli:commands",
        "//comm",
        "//core",
        "//formats",
        "//inference",
        "//planner",
        "//planner/report",
        "//quant/cuda",
        "//sharding",
        "@nanobind",
    ],
)
