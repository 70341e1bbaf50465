// Usage: bandwidth THREADS. Prints the bytes and the seconds of the fastest way found to read a
// buffer far larger than any cache. Prefetchers differ, so it tries several streams a thread, with
// and without software prefetch.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <thread>
#include <vector>

#if __has_include(<sys/mman.h>)
#include <sys/mman.h>
#endif

namespace {

using Half = std::uint64_t __attribute__((vector_size(32)));
struct Line {
  Half low, high;
};

constexpr std::size_t kBytes = std::size_t{1} << 30;
constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kLines = kBytes / sizeof(Line);
constexpr std::size_t kAhead = 32;  // lines
constexpr int kPasses = 3;

template <int Streams, bool Prefetch>
void scan(const Line* lines, std::size_t count) {
  const std::size_t length = count / Streams;
  Half sum{};
  for (std::size_t index = 0; index < length; ++index) {
    for (int stream = 0; stream < Streams; ++stream) {
      const Line* line = lines + stream * length + index;
      if (Prefetch) __builtin_prefetch(line + kAhead);
      sum += line->low ^ line->high;
    }
  }
  [[maybe_unused]] volatile std::uint64_t used = sum[0] + sum[1] + sum[2] + sum[3];
}

using Scan = void (*)(const Line*, std::size_t);

// The mean over the passes: one lucky pass is no speed that a model could sustain.
double seconds(Scan method, const Line* lines, int threads) {
  const std::size_t share = kLines / threads;
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> readers;
  for (int thread = 0; thread < threads; ++thread) {
    readers.emplace_back([=] {
      for (int pass = 0; pass < kPasses; ++pass) method(lines + thread * share, share);
    });
  }
  for (auto& reader : readers) reader.join();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / kPasses;
}

}  // namespace

int main(int count, char** arguments) {
  const int threads = count > 1 ? std::max(1, std::atoi(arguments[1])) : 1;
  void* buffer = operator new(kBytes + kAhead * sizeof(Line), std::align_val_t{kHugePage});
#ifdef MADV_HUGEPAGE
  madvise(buffer, kBytes, MADV_HUGEPAGE);
#endif
  std::memset(buffer, 1, kBytes);  // untouched pages would all be one page of zeros
  double best = 1e9;
  for (Scan method : {scan<1, false>, scan<1, true>, scan<2, false>, scan<2, true>, scan<4, false>,
                      scan<4, true>}) {
    best = std::min(best, seconds(method, static_cast<const Line*>(buffer), threads));
  }
  std::printf("%zu %.9f\n", kBytes, best);
}
