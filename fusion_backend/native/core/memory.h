// Aligned memory, and pools that let a call reuse what an earlier one left.
#pragma once

#include <memory>

#include "core/operand.h"

namespace fusion {

// Uninitialised bytes for long use: aligned to a cache line, and on huge pages if they are many.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index size);
  std::byte* data() const { return data_.get(); }
  Index size() const { return size_; }

 private:
  struct Release {
    Index mapped_bytes;  // 0 for memory from the heap
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Release> data_{nullptr, Release{0}};
  Index size_ = 0;
};

// Throws std::bad_alloc if the address space is nearly spent. Neither library survives that: libgomp
// ends the process if it cannot start a thread, and oneDNN goes on without a kernel that it had no
// room to generate.
void require_headroom();

// Lends each borrower an object of its own. The GIL guards it: a mutex could be left locked in the
// child of a fork.
template <class T>
class Pool {
 public:
  class Loan {
   public:
    explicit Loan(Pool& pool) : pool_(pool) {
      if (pool.idle_.empty()) {
        pool.idle_.reserve(pool.all_.size() + 1);  // so that giving back cannot fail
        pool.idle_.push_back(pool.all_.emplace_back(std::make_unique<T>()).get());
      }
      item_ = pool.idle_.back();
      pool.idle_.pop_back();
    }
    Loan(const Loan&) = delete;
    ~Loan() { pool_.idle_.push_back(item_); }
    T& operator*() const { return *item_; }
    T* operator->() const { return item_; }

   private:
    Pool& pool_;
    T* item_;
  };

  Pool() = default;
  Pool(const Pool&) = delete;
  const std::vector<std::unique_ptr<T>>& all() const { return all_; }
  const std::vector<T*>& idle() const { return idle_; }

 private:
  std::vector<std::unique_ptr<T>> all_;
  std::vector<T*> idle_;
};

}  // namespace fusion
