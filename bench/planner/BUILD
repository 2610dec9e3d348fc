exports_files(
    ["planner_baselines.csv"],
    visibility = ["//tests:__subpackages__"],
)
