// For LD_PRELOAD: reads of whole pages take a second, while the file that $SLOW_DISK names exists.

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved.
extern "C" ssize_t pread(int descriptor, void* out, size_t bytes, off_t offset) {
  static const auto next = reinterpret_cast<decltype(&pread)>(dlsym(RTLD_NEXT, "pread"));
  if (bytes % 4096 == 0 && offset % 4096 == 0 && access(std::getenv("SLOW_DISK"), F_OK) == 0)
    sleep(1);
  return next(descriptor, out, bytes, offset);
}
