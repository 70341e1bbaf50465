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

// A sliding window keeps this many more positions, so that drafted tokens can be taken back.
constexpr int kUndoable = 64;

// The keys and values of one sequence, in some layers. A copy shares the pages.
struct KVCache {
  std::shared_ptr<PagePool> pool;  // null if there are no such layers
  int window = 0;                  // 0 for none
  std::vector<Memory> pages = {};
  int length = 0;
  int freed = 0;  // pages, which lay behind the window

  // Makes the next `count` positions writable.
  void reserve(int count);
  bool can_truncate(int new_length) const;
  void truncate(int new_length);
};

// An encoder's input, and the keys and values of cross-attention to it. It is encoded
// on first use, and shared by all forks.
struct Source {
  std::vector<int> tokens;
  KVCache kv_cache;
};

// What convolutions and linear attention keep of a sequence. Copies share it until one moves on.
struct RecurrentState {
  std::shared_ptr<PagePool> pool;  // null without such layers
  Memory values = {};              // null before the first token

  // Makes `values` this copy's own, to be written, and returns the state to read.
  Memory advance();
};

struct Sequence {
  KVCache kv_cache, window_cache = {};
  RecurrentState recurrent = {};
  std::shared_ptr<Source> source = {};

  // The longest beginning, of at most `length` tokens, that it can be cut to.
  int nearest_cut(int length) const;
  void truncate(int length);
};

}  // namespace nextok
