// The key-value cache: pages of 16 positions, shared between sequences and copied on write.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "memory.h"

namespace nextok {

// Hands out pages of one size. A page returns when its last holder lets go, on any thread.
class PagePool : public std::enable_shared_from_this<PagePool> {
 public:
  // A page holds `heads` heads, counting every layer's.
  PagePool(size_t heads, int head_width, bool half);

  Memory take();
  size_t bytes_in_use();

  const int head_width;
  const bool half;
  const size_t head_bytes, page_bytes;

 private:
  struct Slab {
    Memory memory;
    std::vector<std::byte*> free;
  };

  void give_back(std::list<Slab>::iterator slab, std::byte* page);

  const size_t pages_per_slab_;
  std::mutex mutex_;
  std::list<Slab> slabs_;
  size_t in_use_ = 0;
};

// The keys and values of a run of positions. A copy shares the pages.
struct History {
  std::shared_ptr<PagePool> pool;
  std::vector<Memory> pages = {};
  int length = 0;

  // Makes the next `count` positions writable.
  void reserve(int count);
  void truncate(int new_length);
};

// What a decoder attends to across: encoded on first use, and shared by all forks.
struct Source {
  std::vector<int> tokens;
  History keys;
};

struct Sequence {
  History history;
  std::shared_ptr<Source> source;
};

}  // namespace nextok
