workspace(name = "shardwright")

load("//third_party:conda.bzl", "shardwright_dependencies")

shardwright_dependencies()
