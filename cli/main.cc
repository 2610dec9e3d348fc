#include "shardwright/cli/program.h"

int main(int argc, char** argv) {
  return shardwright::cli::run_program({argv, static_cast<size_t>(argc)});
}
