// Finds a step that strays from its buffers. To a sanitizer an arena is one allocation, and the
// code that oneDNN generates is not seen at all.
#pragma once

#include "core/operand.h"

namespace fusion {

#ifdef __SANITIZE_ADDRESS__
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

// A part of the arena that a step may touch.
struct Region {
  std::string name;
  Index offset, bytes;
};

// Stands around a step's regions while it runs. The bytes on both sides of each are marked, and
// read as NaN. Under AddressSanitizer, all of the arena but the regions is out of bounds too.
class Guards {
 public:
  Guards(std::byte* arena, Index arena_bytes, const std::vector<Region>& regions, Index width);
  Guards(const Guards&) = delete;
  ~Guards();

  // Throws if a mark has changed.
  void check(const std::string& kernel) const;

 private:
  std::byte* const arena_;
  const Index arena_bytes_;
  const std::vector<Region>& regions_;
  const Index width_;
};

}  // namespace fusion
