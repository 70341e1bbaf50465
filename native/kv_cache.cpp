#include "kv_cache.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common.h"
#include "kernels.h"

namespace nextok {
namespace {

#ifdef NEXTOK_SANITIZE
constexpr size_t kSlabBytes = 0;  // a slab for each page, so that an overrun is seen
#else
constexpr size_t kSlabBytes = 8 << 20;
#endif
constexpr size_t kSpareBytes = 32 << 20;  // free pages kept for the next request

}  // namespace

size_t kv_head_bytes(int width, bool half) {
  return size_t{kPanel} * (width + round_up(width, kPanel)) * (half ? 2 : 4);
}

PagePool::PagePool(size_t bytes, bool half)
    : page_bytes(std::max<size_t>(bytes, 64)),  // a stack may have no attention
      half(half),
      pages_per_slab_(std::max<size_t>(1, kSlabBytes / page_bytes)) {}

Memory PagePool::take() {
  std::unique_lock lock(mutex_);
  auto slab = std::ranges::find_if(slabs_, [](const Slab& each) { return !each.free.empty(); });
  if (slab == slabs_.end()) {
    Slab fresh{allocate(pages_per_slab_ * page_bytes), {}};
    for (size_t i = pages_per_slab_; i-- > 0;) {
      fresh.free.push_back(fresh.memory.get() + i * page_bytes);
    }
    slab = slabs_.insert(slabs_.end(), std::move(fresh));
  }
  std::byte* page = slab->free.back();
  slab->free.pop_back();
  in_use_++;
  lock.unlock();
  return {page, [pool = shared_from_this(), slab](std::byte* p) { pool->give_back(slab, p); }};
}

void PagePool::give_back(std::list<Slab>::iterator slab, std::byte* page) {
  std::lock_guard lock(mutex_);
  slab->free.push_back(page);
  in_use_--;
  size_t spare = (slabs_.size() * pages_per_slab_ - in_use_) * page_bytes;
  if (slab->free.size() == pages_per_slab_ && spare > kSpareBytes) slabs_.erase(slab);
}

size_t PagePool::bytes_in_use() {
  std::lock_guard lock(mutex_);
  return in_use_ * page_bytes;
}

void KVCache::reserve(int count) {
  if (!pool) return;
  while (window && (freed + 1) * kPanel <= length - window - kUndoable) pages[freed++].reset();
  if (length % kPanel && pages[length / kPanel].use_count() > 1) {
    Memory copy = pool->take();
    std::memcpy(copy.get(), pages[length / kPanel].get(), pool->page_bytes);
    pages[length / kPanel] = std::move(copy);
  }
  while (std::ssize(pages) * kPanel < length + count) pages.push_back(pool->take());
}

bool KVCache::can_truncate(int new_length) const {
  return !freed || !new_length || new_length + 1 - window >= freed * kPanel;
}

void KVCache::truncate(int new_length) {
  length = new_length;
  if (pool) pages.resize(divide_up(length, kPanel));
  if (!length) freed = 0;
}

Memory RecurrentState::advance() {
  if (!pool || values.use_count() == 1) return values;
  Memory before = std::exchange(values, pool->take());
  if (!before) std::memset(values.get(), 0, pool->page_bytes);
  return before ? before : values;
}

int Sequence::nearest_cut(int length) const {
  if (length >= kv_cache.length) return kv_cache.length;
  return length > 0 && !recurrent.pool && window_cache.can_truncate(length) ? length : 0;
}

void Sequence::truncate(int length) {
  require(nearest_cut(length) == length, "a sequence cannot be cut to that length");
  kv_cache.truncate(length), window_cache.truncate(length);
  if (!length) recurrent.values.reset();
}

}  // namespace nextok
