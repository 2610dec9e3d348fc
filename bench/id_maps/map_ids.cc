// Our side of bench/id_maps/compare.py: map_ids CHECKPOINT BATCH ROWS
//
// It prints the bytes of the first table's id map. Then, for each line that it reads, it maps the
// batch's ids as a lookup does, and prints the nanoseconds for one. It writes their rows at the
// end.

#include <algorithm>
#include <chrono>
#include <exception>
#include <iostream>
#include <string>
#include <vector>

#include "shardwright/formats/batch_file.h"
#include "shardwright/formats/config_json.h"
#include "shardwright/formats/dense_tensor.h"
#include "shardwright/quant/id_index_builder.h"
#include "shardwright/sharding/store/id_mapper.h"

namespace shardwright {
namespace {

constexpr int64_t kWindowIds = 2048;

void run(const char* checkpoint, const char* batch_file, const char* rows_file) {
  const Model model = read_config(checkpoint).model;
  const SafetensorsFile weights(checkpoint);
  const TableReader reader = open_tables(model, weights).front();
  const Tensor index = build_id_index(reader);
  const auto mapper = make_raw_id_mapper(IdIndex::at(index.view.data, *reader.table().config));
  const Batch batch = read_batch(batch_file);
  const int64_t ids = batch.values.rows();
  std::vector<int64_t> rows(ids);
  std::cout << index.view.size_bytes() << '\n' << std::flush;

  for (std::string line; std::getline(std::cin, line);) {
    const auto start = std::chrono::steady_clock::now();
    for (int64_t first = 0; first < ids; first += kWindowIds) {
      mapper->map(batch.values.slice_rows(first, std::min(kWindowIds, ids - first)),
                  std::span(rows).subspan(first), true);
    }
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    std::cout << time.count() / static_cast<double>(ids) << '\n' << std::flush;
  }
  write_dense_tensors(rows_file, std::vector{DenseTensor::of("rows", rows, {ids})});
}

}  // namespace
}  // namespace shardwright

int main(int argc, char** argv) {
  try {
    if (argc == 4) shardwright::run(argv[1], argv[2], argv[3]);
    return argc == 4 ? 0 : 2;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
