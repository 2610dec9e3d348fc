load("//tools:rules.bzl", "sw_library")

package(default_visibility = ["//:sharding_and_above"])

# What any device's kernels share: the stored row, and the description of resident rows.
sw_library(
    name = "rows",
    srcs = ["row_codec.cc"],
    hdrs = [
        "resident_columns.h",
        "row_codec.h",
    ],
    visibility = [
        ":__subpackages__",
        "//:sharding_and_above",
    ],
    deps = ["//core:internal"],
)

sw_library(
    name = "quant",
    srcs = [
        "aliased_weights.cc",
        "checkpoint_names.cc",
        "id_index_builder.cc",
        "reference.cc",
        "reference_ids.cc",
        "table_chunks.cc",
        "table_reader.cc",
    ],
    hdrs = [
        "aliased_weights.h",
        "checkpoint_names.h",
        "id_index_builder.h",
        "reference.h",
        "reference_ids.h",
        "table_chunks.h",
        "table_reader.h",
        "tensors_in_files.h",
    ],
    deps = [
        ":rows",
        "//core:internal",
        "//quant/cpu",
    ],
)
