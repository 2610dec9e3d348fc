#include "shardwright/formats/package_json.h"

#include <algorithm>
#include <array>

#include <fmt/ranges.h>

#include "shardwright/core/arithmetic.h"
#include "shardwright/formats/checksum.h"
#include "shardwright/formats/json.h"

namespace shardwright {
namespace {

constexpr std::array kCheckedFiles = {kPackageTablesFile, kPackageDenseFile, kPackageExampleFile};
constexpr std::array kOutputStructures = {"tensor", "tuple", "list", "dict"};

bool exists_in(const std::filesystem::path& folder, const char* file) {
  std::error_code unreadable;
  return std::filesystem::exists(folder / file, unreadable);
}

void require_file(const std::filesystem::path& folder, const char* file) {
  if (exists_in(folder, file)) return;
  refuse("{} is not a whole package: it has no {}", in_quotes(folder.native()), file);
}

std::string read_covered(const std::filesystem::path& path) {
  const InputFile file(path);
  return file.read_text(0, path.filename() == kPackageTablesFile
                               ? read_safetensors_header(file).data_offset
                               : file.size_bytes());
}

std::string checksum_text(std::string_view bytes) {
  return fmt::format("{:0{}x}", checksum_of(std::as_bytes(std::span(bytes))), kChecksumDigits);
}

std::vector<TensorSignature> parse_signatures(const JsonValue& list) {
  return list.as_list([](const JsonValue& json) {
    json.check_keys({"name", "dtype", "shape"});
    return TensorSignature{json.at("name").as_string(), json.at("dtype").as_string(),
                           json.at("shape").as_list([](const JsonValue& size) {
                             return size.is_string() ? Dimension(size.as_string())
                                                     : Dimension(size.as_int64(0));
                           })};
  });
}

PackagedLookup parse_lookup(const JsonValue& json) {
  json.check_keys({"module", "output_dtype", "input", "offsets", "per_sample_weights",
                   "include_last_offset", "padding_idx"});
  PackagedLookup lookup{json.at("module").as_string(),
                        json.at("output_dtype").as_enum<ScalarType>()};
  if (const auto v = json.find("input")) lookup.input = v->as_string();
  if (const auto v = json.find("offsets")) lookup.offsets = v->as_string();
  if (const auto v = json.find("per_sample_weights")) lookup.per_sample_weights = v->as_string();
  if (const auto v = json.find("include_last_offset")) lookup.include_last_offset = v->as_bool();
  if (const auto v = json.find("padding_idx")) lookup.padding_idx = v->as_int64(0);
  return lookup;
}

}  // namespace

bool is_package(const std::filesystem::path& path) {
  return exists_in(path, kPackageManifestFile) ||
         std::ranges::any_of(kCheckedFiles,
                             [&](const char* file) { return exists_in(path, file); });
}

std::string TensorSignature::describe() const {
  std::vector<std::string> sizes(shape.size());
  std::ranges::transform(shape, sizes.begin(), [](const Dimension& size) {
    return std::visit([](const auto& value) { return printable(fmt::to_string(value)); }, size);
  });
  return fmt::format("{} [{}]", printable(dtype), fmt::join(sizes, ", "));
}

std::string PackageManifest::read_checked(const std::string& file) const {
  std::string bytes = read_covered(folder / file);
  if (checksum_text(bytes) == checksums.at(file)) return bytes;
  refuse("{} is damaged, half written or from another package: its checksum is not the one in {}",
         in_quotes((folder / file).native()), kPackageManifestFile);
}

PackageManifest read_package_manifest(const std::filesystem::path& folder) {
  require_file(folder, kPackageManifestFile);
  for (const char* file : kCheckedFiles) require_file(folder, file);
  const JsonValue json = read_json_file(folder / kPackageManifestFile);
  json.check_version();
  json.check_keys({"version", "pytorch_version", "device", "instruction_set", "arguments",
                   "features", "inputs", "lookups", "lookup_outputs", "outputs", "output_structure",
                   "ranges", "fixed_ties", "library", "checksums"});
  PackageManifest manifest{
      .folder = folder,
      .pytorch_version = json.at("pytorch_version").as_string(),
      .device = json.at("device").as_string(),
      .instruction_set = json.at("instruction_set").as_string(),
      .arguments = json.at("arguments").as_strings(),
      .output_structure =
          kOutputStructures[json.at("output_structure").as_one_of(kOutputStructures)],
      .inputs = parse_signatures(json.at("inputs")),
      .lookups = json.at("lookups").as_list(parse_lookup),
      .lookup_outputs = parse_signatures(json.at("lookup_outputs")),
      .outputs = parse_signatures(json.at("outputs")),
      .library_offset = json.at("library").at("offset").as_int64(0),
      .library_bytes = json.at("library").at("bytes").as_int64(1)};
  if (const auto v = json.find("features")) manifest.features = v->as_string();
  if (manifest.outputs.empty()) json.at("outputs").reject("a model has at least one output");
  for (const JsonValue& range : json.at("ranges").members()) {
    const std::optional<JsonValue> most = range.find("max");
    manifest.ranges[std::string(range.key())] = {range.at("min").as_int64(0),
                                                 most ? most->as_int64(0) : kUnlimited};
  }
  for (const JsonValue& tie : json.at("fixed_ties").members()) {
    manifest.fixed_ties[std::string(tie.key())] = tie.as_string();
  }
  for (const char* file : kCheckedFiles) {
    manifest.checksums[file] = json.at("checksums").at(file).as_string();
  }
  return manifest;
}

std::string package_file_checksum(const std::filesystem::path& path) {
  return checksum_text(read_covered(path));
}

}  // namespace shardwright
