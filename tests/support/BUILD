load("//tools:rules.bzl", "sw_library")

package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

sw_library(
    name = "errors",
    hdrs = ["errors.h"],
    deps = ["//core"],
)

sw_library(
    name = "mentions",
    hdrs = ["mentions.h"],
    deps = ["@googletest"],
)
