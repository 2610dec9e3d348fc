filegroup(
    name = "topologies",
    srcs = glob(["*.json"]),
    visibility = ["//:leaves"],
)
