#include "core/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <new>

#include "core/guards.h"

namespace fusion {
namespace {

constexpr Index kHugePage = 2 << 20;
constexpr Index kHeadroom = 128 << 20;  // oneDNN maps 256 kB for each of a layer's many kernels

// Maps more than is needed, and gives back what lies around the aligned part.
std::byte* map_on_huge_pages(Index size) {
  void* mapping =
      mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  const Index lead = -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
  std::byte* data = static_cast<std::byte*>(mapping) + lead;
  if (lead > 0) munmap(mapping, lead);
  munmap(data + size, kHugePage - lead);
  madvise(data, size, MADV_HUGEPAGE);
  return data;
}

}  // namespace

Buffer::Buffer(Index size) : size_(size) {
  require(size >= 0, "a size in bytes cannot be negative");
  if (size > 4 * kMaxCount) throw std::bad_alloc();
  if (size >= kHugePage && !kSanitized) {  // a sanitizer knows the bounds of the heap's blocks
    const Index mapped = round_up(size, sysconf(_SC_PAGESIZE));
    data_ = {map_on_huge_pages(mapped), Release{mapped}};
  } else {
    void* data = nullptr;
    if (posix_memalign(&data, kCacheLine, size > 0 ? size : 1) != 0) throw std::bad_alloc();
    data_.reset(static_cast<std::byte*>(data));
  }
}

void require_headroom() {
  void* probe = mmap(nullptr, kHeadroom, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (probe == MAP_FAILED) throw std::bad_alloc();
  munmap(probe, kHeadroom);
}

void Buffer::Release::operator()(std::byte* data) const {
  if (mapped_bytes > 0) {
    munmap(data, mapped_bytes);
  } else {
    std::free(data);
  }
}

}  // namespace fusion
