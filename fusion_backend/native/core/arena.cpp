#include "core/arena.h"

#include <algorithm>

namespace fusion {

Places place(const std::map<int, Index>& sizes, const std::vector<std::vector<int>>& steps,
             Index guard) {
  struct Block {
    Index start, end;
    size_t last_step;
  };
  std::map<int, size_t> last_steps;
  for (size_t step = 0; step < steps.size(); ++step) {
    for (int slot : steps[step]) {
      if (sizes.contains(slot)) last_steps[slot] = step;
    }
  }
  Places places;
  std::vector<Block> live;  // by their starts
  for (size_t step = 0; step < steps.size(); ++step) {
    for (int slot : steps[step]) {
      const auto found = sizes.find(slot);
      if (found == sizes.end() || places.contains(slot)) continue;
      require(found->second >= 0, "a temporary's size is negative");
      if (found->second > kMaxCount) throw std::bad_alloc();
      const Index size = guard + found->second + guard;
      Index start = 0;
      auto next = live.begin();
      for (; next != live.end() && start + size > next->start; ++next) {
        start = std::max(start, round_up(next->end, kCacheLine));
      }
      if (start > kMaxCount - guard) throw std::bad_alloc();
      live.insert(next, {start, start + size, last_steps[slot]});
      places[slot] = {start + guard, found->second};
    }
    std::erase_if(live, [&](const Block& block) { return block.last_step == step; });
  }
  return places;
}

Index Arenas::bytes() const {
  Index bytes = 0;
  for (const auto& arena : all()) bytes += arena->size();
  return bytes;
}

void Arenas::fit(Buffer& arena, Index bytes) {
  calm_calls_ = largest_ <= kAlwaysKept ? calm_calls_ + 1 : 0;
  if (calm_calls_ == kMostPatience) patience_ = kLeastPatience;
  if (largest_ <= kAlwaysKept || bytes > largest_ / kTooLarge) {
    small_calls_ = 0;
  } else if (++small_calls_ == patience_) {
    const auto free_if_large = [](Buffer& buffer) {
      if (buffer.size() > kAlwaysKept) buffer = Buffer();
    };
    free_if_large(arena);
    for (Buffer* other : idle()) free_if_large(*other);
    largest_ = small_calls_ = 0;
    for (const auto& other : all()) largest_ = std::max(largest_, other->size());
    patience_ = std::min(2 * patience_, kMostPatience);
  }
  if (arena.data() && arena.size() >= bytes) return;
  arena = Buffer();  // so that the old and the new are not held at once
  arena = Buffer(bytes);
  largest_ = std::max(largest_, bytes);
}

}  // namespace fusion
