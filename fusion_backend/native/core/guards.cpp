#include "core/guards.h"

#include <algorithm>
#include <stdexcept>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, bytes) ((void)(data), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(data, bytes) ((void)(data), (void)(bytes))
#endif

namespace fusion {
namespace {

constexpr std::byte kMark{0xFF};

}  // namespace

Guards::Guards(std::byte* arena, Index arena_bytes, const std::vector<Region>& regions, Index width)
    : arena_(arena), arena_bytes_(arena_bytes), regions_(regions), width_(width) {
  for (const Region& region : regions_) {
    std::fill_n(arena_ + region.offset - width_, width_, kMark);
    std::fill_n(arena_ + region.offset + region.bytes, width_, kMark);
  }
  ASAN_POISON_MEMORY_REGION(arena_, arena_bytes_);
  for (const Region& region : regions_) {
    ASAN_UNPOISON_MEMORY_REGION(arena_ + region.offset, region.bytes);
  }
}

Guards::~Guards() { ASAN_UNPOISON_MEMORY_REGION(arena_, arena_bytes_); }

void Guards::check(const std::string& kernel) const {
  const auto require_marks = [&](Index offset, const char* side, const Region& region) {
    ASAN_UNPOISON_MEMORY_REGION(arena_ + offset, width_);
    if (std::count(arena_ + offset, arena_ + offset + width_, kMark) != width_) {
      throw std::runtime_error(kernel + " wrote " + side + region.name);
    }
  };
  for (const Region& region : regions_) {
    require_marks(region.offset - width_, "before the start of ", region);
    require_marks(region.offset + region.bytes, "past the end of ", region);
  }
}

}  // namespace fusion
