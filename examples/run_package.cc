// Scores a batch with a whole model that shardwright.package wrote. It needs no Python, and finds
// LibTorch when it runs.
//
//   SHARDWRIGHT_LIBTORCH=FOLDER run_package PACKAGE BATCH

#include <cstdlib>
#include <exception>
#include <iostream>

#include "shardwright/inference/package.h"

namespace sw = shardwright;

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: run_package PACKAGE BATCH\n";
    return EXIT_FAILURE;
  }
  try {
    const sw::Package model = sw::load_package(argv[1], {.topology = {.world_size = 2}});
    model.verify();
    // A server would fill in a Batch and DenseTensors from its request instead.
    const sw::ModelInputs inputs = model.dense().read_inputs(argv[2]);
    for (const sw::DenseTensor& output : model.forward(inputs)) {
      std::cout << output.name << ": " << output.describe() << '\n';
      for (const double value : output.values()) std::cout << "  " << value << '\n';
    }
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
