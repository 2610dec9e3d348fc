config_setting(
    name = "cuda",
    define_values = {"shardwright_cuda": "1"},
    visibility = ["//visibility:public"],
)

# No platform has this. It stands in for @platforms//:incompatible, whose package needs a download.
constraint_setting(name = "never")

constraint_value(
    name = "incompatible",
    constraint_setting = ":never",
    visibility = ["//visibility:public"],
)
