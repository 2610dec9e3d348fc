load("//tools:rules.bzl", "sw_library", "sw_test")

package(default_testonly = True)

sw_library(
    name = "problems",
    srcs = [
        "brute_force.cc",
        "problems.cc",
    ],
    hdrs = [
        "brute_force.h",
        "problems.h",
    ],
    copts = ["-O1"],
    deps = [
        "//core:internal",
        "//planner",
    ],
)

sw_library(
    name = "mentions_all",
    hdrs = ["mentions_all.h"],
    deps = ["@googletest"],
)

sw_test(
    name = "planner_test",
    srcs = [
        "cache_model_test.cc",
        "cost_model_test.cc",
        "no_plan_test.cc",
        "planner_test.cc",
        "report_test.cc",
        "spill_test.cc",
    ],
    deps = [
        ":mentions_all",
        ":problems",
        "//core:internal",
        "//formats",
        "//planner",
        "//planner/report:internal",
        "//tests/support:errors",
        "//tests/support:zipf",
    ],
)

sw_test(
    name = "certificate_test",
    deps = [
        ":problems",
        "//core:internal",
        "//planner",
    ],
)

sw_test(
    name = "quality_test",
    data = [
        "//bench/planner:planner_baselines.csv",
        "//configs:models",
        "//configs/topologies",
    ],
    deps = [
        "//core:internal",
        "//formats",
        "//planner",
    ],
)

sw_test(
    name = "commands_test",
    data = ["//configs:models"],
    deps = [
        ":mentions_all",
        "//formats",
        "//tests/support:command_line",
        "//tests/support:scratch_folder",
    ],
)

sw_test(
    name = "operator_test",
    data = ["//configs:models"],
    deps = [
        ":mentions_all",
        ":problems",
        "//core:internal",
        "//formats",
        "//planner",
        "//planner/report:internal",
        "//tests/support:errors",
    ],
)

sw_test(
    name = "capacity_test",
    deps = [
        ":mentions_all",
        ":problems",
        "//core:internal",
        "//server/capacity",
        "//tests/support:errors",
    ],
)
