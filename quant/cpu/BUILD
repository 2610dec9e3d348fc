load("//tools:rules.bzl", "sw_library")

# On x86 the kernels are built for AVX-512, AVX2 and SSE2; Highway's other variants add only compile
# time. Arm's SVE is left out because the kernels keep their sums in arrays of vectors.
_UNUSED_TARGETS = [
    "HWY_AVX10_2",
    "HWY_AVX3_SPR",
    "HWY_AVX3_ZEN4",
    "HWY_AVX3_DL",
    "HWY_SSE4",
    "HWY_SSSE3",
    "HWY_ALL_SVE",
]

sw_library(
    name = "cpu",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    local_defines = ["HWY_DISABLED_TARGETS=({})".format("|".join(_UNUSED_TARGETS))],
    visibility = [
        "//:sharding_and_above",
        "//quant:__pkg__",
    ],
    deps = [
        "//core:internal",
        "//quant:rows",
        "@highway",
    ],
)
