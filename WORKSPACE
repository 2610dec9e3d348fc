workspace(name = "shardwright")

load("//third_party:conda.bzl", "shardwright_dependencies")
load("//third_party:python.bzl", "python_dependencies")

shardwright_dependencies()

python_dependencies()
