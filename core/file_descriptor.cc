#include "shardwright/core/file_descriptor.h"

#include <unistd.h>

namespace shardwright {

FileDescriptor::~FileDescriptor() {
  if (descriptor_ >= 0) close(descriptor_);
}

}  // namespace shardwright
