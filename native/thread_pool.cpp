#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "common.h"

#if __has_include(<pthread.h>) && !defined(_WIN32)
#include <pthread.h>
#define NEXTOK_CAN_FORK
#endif
#if defined(__x86_64__) || defined(_M_X64)
#include <immintrin.h>
#endif

namespace nextok {
namespace {

// Long enough to span Python's work between two steps.
constexpr std::chrono::milliseconds kPatience{3};

std::atomic<int> forks{0};
#ifdef NEXTOK_CAN_FORK
[[maybe_unused]] const int counts_forks = pthread_atfork(nullptr, nullptr, [] { forks++; });
#endif

// Spins for a few microseconds, and reports whether `ready` came true. Failing that it offers the
// core to whoever else wants it, which may be the very thread that it is waiting for.
template <class Ready>
bool spin(const Ready& ready) {
  for (int turn = 0; turn < 256; turn++) {
    if (ready()) return true;
#if defined(__x86_64__) || defined(_M_X64)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

// The tasks that one thread has yet to start. Both ends share a word, so a claim is one exchange.
class alignas(128) Share {
 public:
  void assign(uint64_t first, uint64_t last) {
    ends_.store(first | last << 32, std::memory_order_release);
  }

  // A task, or -1 if none is left.
  int claim(bool from_front) {
    uint64_t ends = ends_.load(std::memory_order_relaxed);
    for (;;) {
      uint32_t first = static_cast<uint32_t>(ends), last = static_cast<uint32_t>(ends >> 32);
      if (first == last) return -1;
      uint64_t rest = from_front ? ends + 1 : ends - (uint64_t{1} << 32);
      if (ends_.compare_exchange_weak(ends, rest, std::memory_order_acquire)) {
        return static_cast<int>(from_front ? first : last - 1);
      }
    }
  }

 private:
  std::atomic<uint64_t> ends_{0};
};

}  // namespace

class ThreadPool::Crew {
 public:
  const int forks_at_start = forks;

  explicit Crew(int threads) : shares_(threads) {
    workers_.reserve(threads);
    try {
      for (int thread = 1; thread < threads; thread++) {
        workers_.emplace_back([this, thread] { serve(thread); });
      }
    } catch (const std::system_error&) {
      // The system allows no more threads: those that started take over the other shares.
    }
  }

  ~Crew() {
    stopping_ = true;
    announce();
    for (std::thread& worker : workers_) worker.join();
  }

  void run(int count, const void* function, Call call) {
    // A caller that turns to another model, as to a draft model, needs these cores for that one.
    thread_local std::shared_ptr<std::atomic<bool>> last_used;
    if (last_used != expects_work_) {
      if (last_used) *last_used = false;
      last_used = expects_work_;
    }
    if (!*expects_work_) *expects_work_ = true;
    function_ = function, call_ = call;
    unfinished_.store(count, std::memory_order_relaxed);
    uint64_t threads = shares_.size();
    for (uint64_t i = 0; i < threads; i++) {
      shares_[i].assign(divide_up(count * i, threads), divide_up(count * (i + 1), threads));
    }
    announce();
    work(0);
    while (!spin([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) continue;
  }

 private:
  void announce() {
    round_++;
    if (sleepers_ == 0) return;
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }

  // A round cannot end while a claimed task is unreported, so after a claim `call_` is current.
  void work(int thread) {
    int threads = static_cast<int>(shares_.size()), done = 0;
    for (int i = 0; i < threads; i++) {
      Share& share = shares_[(thread + i) % threads];
      for (int task; (task = share.claim(i == 0)) >= 0; done++) call_(function_, task, thread);
    }
    if (done) unfinished_.fetch_sub(done, std::memory_order_release);
  }

  void serve(int thread) {
    for (uint64_t seen = 0;;) {
      auto announced = [&] { return round_ != seen; };
      auto deadline = std::chrono::steady_clock::now() + kPatience;
      while (!spin(announced)) {
        if (*expects_work_ && std::chrono::steady_clock::now() < deadline) continue;
        std::unique_lock lock(mutex_);
        sleepers_++;
        wake_.wait(lock, announced);
        sleepers_--;
      }
      seen = round_;
      if (stopping_) return;
      work(thread);
    }
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::shared_ptr<std::atomic<bool>> expects_work_ = std::make_shared<std::atomic<bool>>();
  std::mutex mutex_;
  std::condition_variable wake_;
  alignas(128) std::atomic<uint64_t> round_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  const void* function_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
};

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  require(threads >= 1 && threads <= 1024, "the number of threads is out of range");
}

ThreadPool::~ThreadPool() { disown_crew_after_fork(); }

// A child process has none of its parent's workers, and would wait for ever to join them.
void ThreadPool::disown_crew_after_fork() {
  if (crew_ && crew_->forks_at_start != forks) static_cast<void>(crew_.release());
}

void ThreadPool::run(int count, const void* function, Call call) {
  disown_crew_after_fork();
  if (!crew_) crew_ = std::make_unique<Crew>(threads_);
  crew_->run(count, function, call);
}

}  // namespace nextok
