// The paged KV cache: pages of 16 positions, shared between sequences and copied on write.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "memory.h"

namespace nextok {

// The room that one head's keys and values take in a page; HeadCache has their layout.
size_t kv_head_bytes(int width, bool half);

// Hands out pages of one size. A page returns when its last holder lets go, on any thread.
class PagePool : public std::enable_shared_from_this<PagePool> {
 public:
  // A page holds the heads of every layer, each at its own offset.
  PagePool(size_t page_bytes, bool half);

  Memory take();
  size_t bytes_in_use();

  const size_t page_bytes;
  const bool half;  // float16 rather than float32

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

// The keys and values of one sequence. A copy shares the pages.
struct KVCache {
  std::shared_ptr<PagePool> pool;
  std::vector<Memory> pages = {};
  int length = 0;

  // Makes the next `count` positions writable.
  void reserve(int count);
  void truncate(int new_length);
};

// An encoder's input, and the keys and values of cross-attention to it. It is encoded
// on first use, and shared by all forks.
struct Source {
  std::vector<int> tokens;
  KVCache kv_cache;
};

struct Sequence {
  KVCache kv_cache;
  std::shared_ptr<Source> source;
};

}  // namespace nextok
