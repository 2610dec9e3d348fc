package(default_visibility = ["//:leaves"])

exports_files(glob(["*.json"]))

filegroup(
    name = "models",
    srcs = glob(["*.json"]),
)

filegroup(
    name = "cases",
    srcs = glob(["cases/*.json"]),
)
