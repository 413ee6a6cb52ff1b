// The memory of a call's temporaries: where each lies in it, and how long it is kept.
#pragma once

#include <map>

#include "core/memory.h"

namespace fusion {

using Places = std::map<int, std::pair<Index, Index>>;  // each temporary's offset and bytes

// A place for each slot of `sizes` that a step touches, with `guard` bytes free on both sides.
//
// A slot lives from the first step that touches it to the last. It takes the lowest gap that fits,
// so what was just freed, and is still in cache, is used again first.
Places place(const std::map<int, Index>& sizes, const std::vector<std::vector<int>>& steps,
             Index guard);

// An arena for each call that runs at the same time.
class Arenas : public Pool<Buffer> {
 public:
  Index bytes() const;
  // Gives an arena that is on loan at least so many bytes, and frees those that are far too large.
  void fit(Buffer& arena, Index bytes);

 private:
  static constexpr Index kAlwaysKept = 32 << 20, kTooLarge = 4;
  static constexpr Index kLeastPatience = 2, kMostPatience = 4096;
  Index largest_ = 0, small_calls_ = 0, calm_calls_ = 0;
  // The small calls in a row that free the large arenas. It doubles each time, in case that was
  // a mistake, and starts over once no large arena has been needed for long.
  Index patience_ = kLeastPatience;
};

}  // namespace fusion
